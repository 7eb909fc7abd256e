# pyright: reportMissingImports=false
"""SGLang's Engine as a guest, which takes over no signal and never kills its host."""

import functools
import signal
from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints.engine import Engine, init_tokenizer_manager
from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from ....common.engine.context import clamp_max_tokens
from .hooks import overrides_only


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


def guest_engine_class(scheduler_main: Callable[..., None]) -> type[Engine]:
    """An Engine whose scheduler processes start in `scheduler_main`."""

    @overrides_only
    class GuestEngine(Engine):
        init_tokenizer_manager_func = staticmethod(
            functools.partial(init_tokenizer_manager, TokenizerManagerClass=Manager)
        )
        run_scheduler_process_func = scheduler_main

        @classmethod
        def _launch_scheduler_processes(cls, *args: Any, **kwargs: Any) -> Any:
            # A failing scheduler sends SIGQUIT, on which SGLang has just arranged to kill us.
            signal.signal(signal.SIGQUIT, lambda *_: None)
            return super()._launch_scheduler_processes(*args, **kwargs)

        @classmethod
        def _launch_detokenizer_subprocesses(
            cls, *_: Any, **__: Any
        ) -> tuple[list[Any], list[str]]:
            return [], []  # The core detokenizes.

    return GuestEngine
