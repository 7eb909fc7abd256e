"""Holds the process's one model through its loads, replacements and end."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...backends.process.supervisor import SupervisedEngine
from ...common.budget import MemoryBudget
from ...common.config.schema import ModelSpec
from ...common.errors import EnginebayError, EngineDead, LoadError, NotLoaded
from ...common.lanes import LaneExecutor
from ...common.limits import Limits
from . import allocator, loading

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

log = logging.getLogger(__name__)


class ModelHost:
    def __init__(self, engine: str) -> None:
        asyncio.get_running_loop().set_default_executor(LaneExecutor())
        allocator.map_large_blocks()
        self.engine = engine
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Set when the engine keeps dying. The process then exits, so that it is restarted."""
        self.last_load_failed = False
        self.on_change: Callable[[], None] = lambda: None
        self._model: Model | None = None
        self._idle_budget = MemoryBudget(Limits())
        self._spec: ModelSpec | None = None
        self._loads: set[asyncio.Task[None]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()

    @property
    def model(self) -> "Model":
        if self.failure.done():
            raise EngineDead(f"the engine died: {self.failure.result()}")
        if self._model is None:
            advice = "it is still loading" if self._loads else "call LoadModel first"
            raise NotLoaded(f"model not loaded; {advice}")
        return self._model

    @property
    def budget(self) -> MemoryBudget:
        return self._model.budget if self._model else self._idle_budget

    @property
    def is_ready(self) -> bool:
        return self._model is not None and not (self.failure.done() or self._is_restarting)

    @property
    def is_loading(self) -> bool:
        return bool(self._loads) or self._is_restarting

    @property
    def _is_restarting(self) -> bool:
        """`model` stays usable meanwhile, and its requests wait for the new engine."""
        engine = self._model and self._model.engine
        return isinstance(engine, SupervisedEngine) and engine.is_restarting

    async def load(self, spec: ModelSpec) -> None:
        """Do nothing if this is the loaded model, else replace that. Raises `LoadError`."""
        task = asyncio.create_task(self._load(spec))
        self._loads.add(task)
        task.add_done_callback(self._loads.discard)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise LoadError("the load was cancelled by Free or a shutdown")
        task.result()

    async def free(self) -> None:
        self.cancel_loads()
        async with self._lock:
            self.last_load_failed = False
            await self._unload()

    def cancel_loads(self) -> None:
        for task in self._loads:
            if not task.cancelling():
                task.cancel()

    async def _load(self, spec: ModelSpec) -> None:
        async with self._lock:
            if self._model is not None and spec == self._spec:
                return
            log.info("loading %s on %s", spec.model or spec.model_file, self.engine)
            started_at = time.monotonic()
            self.last_load_failed = False
            try:
                model = await self._replace_model(spec)
            except Exception as error:
                self.last_load_failed = True
                if isinstance(error, EnginebayError):
                    raise LoadError(str(error)) from error
                log.exception("the load hit an unexpected error")
                raise LoadError(f"{type(error).__name__}: {error}") from error
            self._model, self._spec = model, spec
            self._watcher = asyncio.create_task(self._watch(model))
            self.on_change()
            info = model.info
            fields = {
                "task": model.config.checkpoint.task,
                "device": info.device,
                "dtype": info.dtype,
                "context": info.context_length,
                "seconds": round(time.monotonic() - started_at, 1),
            }
            log.info("loaded %s", model.config.name, extra={"fields": fields})

    async def _replace_model(self, spec: ModelSpec) -> "Model":
        # A mistake in the new model's name or options leaves the old one serving.
        config = await loading.resolve_config(spec, self.engine)
        await self._unload()
        return await loading.load_model(config)

    async def _unload(self) -> None:
        model, self._model = self._model, None
        if model and self._watcher:
            self._watcher.cancel()
            self.on_change()
            await model.close()
            log.info("unloaded %s", model.config.name)
            del model
            await asyncio.to_thread(allocator.return_freed_memory)

    async def _watch(self, model: "Model") -> None:
        from ...common.metrics import ENGINE_UP  # The load has imported it by now.

        ENGINE_UP.set_function(lambda: self.is_ready)
        if isinstance(model.engine, SupervisedEngine):
            model.engine.on_change = self.on_change
        self.failure.set_result(await model.engine.wait_dead())
        self.on_change()
