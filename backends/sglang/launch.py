# pyright: reportMissingImports=false
"""Starts SGLang's Engine as a guest, which takes over no signal and never kills its host."""

import functools
import logging
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sglang.srt.entrypoints.engine import Engine, init_tokenizer_manager
from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
from sglang.srt.managers.load_snapshot import shm_path_for
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import kill_process_tree

from ...common.engine.context import clamp_max_tokens
from ...common.errors import LoadError
from .media import correct_processors
from .patching import overrides_only
from .scheduler import SchedulerMain


class PoolInput(EmbeddingReqInput):
    """SGLang takes segment ids only from text that it has tokenized itself."""

    segment_ids: list[int] | None = None


@overrides_only
class Manager(TokenizerManager):
    def auto_create_handle_loop(self) -> None:
        """SGLang's version also installs signal handlers. `SGLangEngine` runs the loop."""

    def _validate_one_request(self, obj: Any, input_ids: list[int] | None, **kwargs: Any) -> None:
        # Only here is the length known of a prompt whose media placeholders have been expanded.
        # With remote encoders there may be no ids yet; the scheduler then expands and clamps.
        if isinstance(obj, GenerateReqInput) and input_ids is not None:
            params = obj.sampling_params
            context_length = self.max_req_input_len + 1
            params["max_new_tokens"] = clamp_max_tokens(
                params["max_new_tokens"], len(input_ids), context_length
            )
        super()._validate_one_request(obj, input_ids, **kwargs)

    def _create_tokenized_object(self, obj: Any, *args: Any) -> Any:
        tokenized = super()._create_tokenized_object(obj, *args)
        if isinstance(obj, PoolInput):
            # A batch must have them for all of its requests or for none.
            tokenized.token_type_ids = obj.segment_ids or [0] * len(tokenized.input_ids)
        return tokenized


def launch(server_args: Any, main: SchedulerMain) -> Engine:
    """Block until the model is loaded. The calling thread must outlive the engine, since Linux
    kills the schedulers when it ends."""

    @overrides_only
    class GuestEngine(Engine):
        init_tokenizer_manager_func = staticmethod(
            functools.partial(init_tokenizer_manager, TokenizerManagerClass=Manager)
        )
        run_scheduler_process_func = main

        @classmethod
        def _launch_scheduler_processes(cls, *args: Any, **kwargs: Any) -> Any:
            # A failing scheduler sends SIGQUIT, on which SGLang has just arranged to kill us.
            signal.signal(signal.SIGQUIT, lambda *_: None)
            return super()._launch_scheduler_processes(*args, **kwargs)

        @classmethod
        def _launch_detokenizer_subprocesses(cls, **_: Any) -> tuple[list[Any], list[str]]:
            return [], []  # The core detokenizes.

    correct_processors(main.checkpoint.hf_config.get("model_type"))
    try:
        with _keeping_loggers(server_args.log_level), _temporary_files_in(str(main.scratch_dir)):
            engine = GuestEngine(server_args=server_args)
    except Exception as error:
        kill_process_tree(os.getpid(), include_parent=False)
        if isinstance(error, ImportError):
            raise
        cause = main.read_failure() or f"{type(error).__name__}: {error}"
        raise LoadError(f"SGLang could not load the model: {cause}") from error
    if get_parallel().num_dp_ranks == 1:
        # Only a balancer reads these load reports, and SGLang leaves the file behind.
        Path(shm_path_for(engine.port_args.instance_id)).unlink(missing_ok=True)
    return engine


@contextmanager
def _keeping_loggers(sglang_level: str) -> Iterator[None]:
    logging.getLogger("sglang").setLevel(sglang_level.upper())
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)


@contextmanager
def _temporary_files_in(folder: str) -> Iterator[None]:
    """SGLang never removes its sockets."""
    previous, tempfile.tempdir = tempfile.tempdir, folder
    try:
        yield
    finally:
        tempfile.tempdir = previous
