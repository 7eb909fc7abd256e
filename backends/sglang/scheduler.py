# pyright: reportMissingImports=false
"""The entry point of each scheduler process: SGLang's own, after our corrections."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt.configs.model_config import ModelImpl
from sglang.srt.managers import tp_worker
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.model_loader.utils import get_resolved_model_impl
from sglang.srt.runtime_context import get_context, get_schedule

from ...common.config.schema import Checkpoint
from ..shared.versions import describe_mismatch
from .generation import correct_generation
from .patching import around
from .pooling import classify_every_token, pool_as
from .settings import is_single_node

GIB = 2**30


class RankReport(msgspec.Struct, frozen=True):
    has_embedding_layer: bool
    weight_bytes: int
    kv_cache_bytes: int


@dataclass(frozen=True, slots=True)
class SchedulerMain:
    """Pickled to every rank, and called there.

    Ranks report back through files, since under data parallelism their pipe ends at a controller.
    """

    checkpoint: Checkpoint
    scratch_dir: Path

    def __call__(self, server_args: Any, port_args: Any, *args: Any, **kwargs: Any) -> None:
        with self._recording_failure():
            self._correct()
        placement = {"nnodes": server_args.nnodes, "dist_init_addr": server_args.dist_init_addr}
        if is_single_node(placement):
            # torch's TCP store listens on every interface. Ranks that meet share this port number.
            rendezvous = self.scratch_dir / f"rendezvous-{port_args.nccl_port}"
            os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{rendezvous}")
        run_scheduler_process(server_args, port_args, *args, **kwargs)

    def read_reports(self) -> list[RankReport]:
        files = self.scratch_dir.glob("rank-*.json")
        return [msgspec.json.decode(file.read_bytes(), type=RankReport) for file in files]

    def read_failure(self) -> str | None:
        """Why the first rank to fail did so. SGLang itself only logs it."""
        return self._failure_file.read_text() if self._failure_file.exists() else None

    @property
    def _failure_file(self) -> Path:
        return self.scratch_dir / "scheduler-failure"

    def _correct(self) -> None:
        around(Scheduler, "__init__")(self._record_failure)
        around(Scheduler, "run_event_loop")(self._record_failure)
        around(Scheduler, "init_ipc_channels")(_bypass_the_detokenizer)
        around(Scheduler, "init_output_streamer")(_bypass_the_detokenizer)
        around(Scheduler, "get_init_info")(self._report)
        around(tp_worker, "get_request_length_limits")(self._use_the_whole_context)
        if self.checkpoint.task == "generate":
            correct_generation(self.checkpoint.eos_token_ids)
            around(Scheduler, "run_event_loop")(_prefill_generic_media_alone)
        elif self.checkpoint.task == "embed":
            pool_as(self.checkpoint.pooling)
        elif self.checkpoint.task == "classify_tokens":
            classify_every_token()

    def _use_the_whole_context(
        self, limits: Callable[..., tuple[int, int]], context: int, capacity: int, **kwargs: Any
    ) -> tuple[int, int]:
        """SGLang keeps a prompt six tokens short of the context. The margin is for admission to the
        KV cache, so it comes out of the cache's capacity instead."""
        total, prompt = limits(context, capacity, **kwargs)
        margin = total - prompt + 2 * get_schedule().page_size
        total = min(context, capacity - margin)
        if self.checkpoint.task != "generate":
            return total, total
        return total, total - 1 - kwargs["num_reserved_tokens"] - kwargs["dllm_block_size"]

    def _report(self, get_init_info: Callable[..., Any], scheduler: Scheduler) -> Any:
        model = scheduler.tp_worker.model_runner.model
        report = RankReport(
            has_embedding_layer=hasattr(model, "get_input_embeddings"),
            weight_bytes=sum(weight.nbytes for weight in model.parameters()),
            kv_cache_bytes=int(scheduler.token_to_kv_pool_allocator.get_kvcache().mem_usage * GIB),
        )
        (self.scratch_dir / f"rank-{os.getpid()}.json").write_bytes(msgspec.json.encode(report))
        return get_init_info(scheduler)

    def _record_failure(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._recording_failure():
            function(*args, **kwargs)

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            if isinstance(error, ImportError):
                cause = describe_mismatch("sglang", error)
            if not self._failure_file.exists():
                self._failure_file.write_text(cause)
            raise


def _bypass_the_detokenizer(init: Callable[..., None], scheduler: Scheduler, *args: Any) -> None:
    """Send ids straight back, as `skip_tokenizer_init` does, but keep a tokenizer for grammars."""
    scheduler.skip_tokenizer_init = True
    init(scheduler, *args)
    scheduler.skip_tokenizer_init = False


def _prefill_generic_media_alone(run: Callable[..., None], scheduler: Scheduler) -> None:
    """SGLang's transformers fallback dies on a batch whose images differ in their tile counts."""
    config = scheduler.model_config
    if config.is_multimodal and get_resolved_model_impl(config) == ModelImpl.TRANSFORMERS:
        get_context().override("enginebay", prefill_max_requests=1)
    run(scheduler)
