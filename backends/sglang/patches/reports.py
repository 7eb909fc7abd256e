# pyright: reportMissingImports=false
"""Each rank reports what it has loaded, and why it failed. SGLang itself only logs these.

Reports travel as files, since under data parallelism a rank's pipe ends at a controller.
"""

import os
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt.managers.scheduler import Scheduler

from ...shared.versions import describe_mismatch
from . import grammar
from .hooks import around

GIB = 2**30


class RankReport(msgspec.Struct, frozen=True):
    has_embedding_layer: bool
    has_grammars: bool
    weight_bytes: int
    kv_cache_bytes: int


@dataclass(frozen=True, slots=True)
class Reports:
    """The ranks write to this folder, and the adapter reads it."""

    folder: Path

    def install(self) -> None:
        around(Scheduler, "__init__")(self._record_failure)
        around(Scheduler, "run_event_loop")(self._record_failure)
        path = self.folder / f"rank-{os.getpid()}.json"

        @around(Scheduler, "get_init_info")
        def _(get_init_info: Callable[..., Any], self: Scheduler) -> Any:
            path.write_bytes(msgspec.json.encode(_describe(self)))
            return get_init_info(self)

    def read_ranks(self) -> list[RankReport]:
        files = self.folder.glob("rank-*.json")
        return [msgspec.json.decode(file.read_bytes(), type=RankReport) for file in files]

    def read_failure(self) -> str | None:
        """Why the first rank to fail did so."""
        return self._failure_file.read_text() if self._failure_file.exists() else None

    @contextmanager
    def recording_failure(self) -> Generator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            if isinstance(error, ImportError):
                cause = describe_mismatch("sglang", error)
            if not self._failure_file.exists():
                self._failure_file.write_text(cause)
            raise

    @property
    def _failure_file(self) -> Path:
        return self.folder / "scheduler-failure"

    def _record_failure(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.recording_failure():
            function(*args, **kwargs)


def _describe(scheduler: Scheduler) -> RankReport:
    model = scheduler.tp_worker.model_runner.model
    return RankReport(
        has_embedding_layer=hasattr(model, "get_input_embeddings"),
        has_grammars=grammar.is_available(scheduler),
        weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        kv_cache_bytes=int(scheduler.token_to_kv_pool_allocator.get_kvcache().mem_usage * GIB),
    )
