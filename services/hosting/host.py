"""Holds the process's one model through its loads, replacements and end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from msgspec.structs import replace

from ...backends.process.supervisor import SupervisedEngine
from ...common import allocator
from ...common.budget import MemoryBudget
from ...common.config.schema import ModelSpec, Reporting
from ...common.errors import EnginebayError, EngineDead, LoadError, NotLoaded
from ...common.lanes import LaneExecutor
from ...common.limits import Limits
from . import loading

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

log = logging.getLogger(__name__)


class Delegate(Protocol):
    """Another backend's process, which holds the model in our place."""

    options: Any
    """What it was asked to load."""

    async def forward(self, method: str, context: Any) -> None: ...

    async def free(self, metadata: Any) -> None: ...

    async def wait_dead(self) -> str: ...

    async def close(self) -> None: ...


class ModelHost:
    def __init__(self, engine: str, reporting: Reporting) -> None:
        asyncio.get_running_loop().set_default_executor(LaneExecutor())
        allocator.keep_little_spare()
        self.engine = engine
        self._reporting = reporting
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Set when the engine keeps dying. The process then exits, so that it is restarted."""
        self.last_load_failed = False
        self.on_change: Callable[[], None] = lambda: None
        self.delegate: Delegate | None = None
        self._model: Model | None = None
        self._idle_budget = MemoryBudget(Limits())
        self._spec: ModelSpec | None = None
        self._loads: set[asyncio.Task[None]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._reload: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()

    @property
    def model(self) -> "Model":
        if self.failure.done():
            raise EngineDead(f"the engine died: {self.failure.result()}")
        if self.delegate:
            raise NotLoaded("a stock backend holds the model; call it through LocalAI")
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
    def _engine(self) -> SupervisedEngine | None:
        engine = self._model and self._model.engine
        return engine if isinstance(engine, SupervisedEngine) else None

    @property
    def _is_restarting(self) -> bool:
        """`model` stays usable meanwhile, and its requests wait for the new engine."""
        return self._engine is not None and self._engine.is_restarting

    async def wait_for_reload(self) -> None:
        """A request begins here, so that it waits while the model is loaded from changed files."""
        if self._engine:
            self._engine.check_weights()
        if self._reload and not self._reload.done():
            await asyncio.wait([self._reload])

    def check_files(self) -> None:
        """For a service that has read the model's files. Raises unless they are the loaded ones."""
        if self._engine:
            self._engine.check_files()
            self._engine.raise_if_ended()

    async def load(self, spec: ModelSpec) -> None:
        """Replace the model, unless it is this one, from the same files. Raises `LoadError`."""
        await self._run_load(lambda: self._load(spec))

    async def hand_over(self, options: object, start: Callable[[], Awaitable[Delegate]]) -> None:
        """Like `load`, for a model that the delegate which `start` returns will hold."""
        await self._run_load(lambda: self._hand_over(options, start))

    async def free(self) -> None:
        self.cancel_loads()
        async with self._lock:
            self.last_load_failed = False
            await self._unload()

    def cancel_loads(self) -> None:
        for task in self._loads:
            if not task.cancelling():
                task.cancel()

    def _start_load(self, load: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """As a task of its own, which Free and a shutdown can cancel."""
        task = asyncio.create_task(self._load_in_turn(load))
        self._loads.add(task)
        task.add_done_callback(self._loads.discard)
        return task

    async def _run_load(self, load: Callable[[], Awaitable[None]]) -> None:
        task = self._start_load(load)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise LoadError("the load was cancelled by Free or a shutdown")
        task.result()

    async def _load_in_turn(self, load: Callable[[], Awaitable[None]]) -> None:
        async with self._lock:
            self.last_load_failed = False
            try:
                await load()
            except Exception as error:
                self.last_load_failed = True
                if isinstance(error, LoadError):
                    raise
                if isinstance(error, EnginebayError):
                    raise LoadError(str(error)) from error
                log.exception("the load hit an unexpected error")
                raise LoadError(f"{type(error).__name__}: {error}") from error

    async def _load(self, spec: ModelSpec) -> None:
        if self._engine and spec == self._spec and not self._engine.revision.find_changed():
            return
        log.info("loading %s on %s", spec.model or spec.model_file, self.engine)
        started_at = time.monotonic()
        # A mistake in the new model's name or options leaves the old one serving.
        config, revision = await loading.resolve_config(spec, self.engine)
        await self._unload()
        model = await loading.load_model(replace(config, reporting=self._reporting), revision)
        self._model, self._spec = model, spec
        self._watch(cast(SupervisedEngine, model.engine), spec)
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

    async def _hand_over(self, options: object, start: Callable[[], Awaitable[Delegate]]) -> None:
        if self.delegate and self.delegate.options == options:
            return
        await self._unload()
        self.delegate = await start()
        self._watcher = asyncio.create_task(self._fail_after(self.delegate.wait_dead))
        self.on_change()

    async def _unload(self) -> None:
        model, self._model = self._model, None
        delegate, self.delegate = self.delegate, None
        if (model or delegate) and self._watcher:
            self._watcher.cancel()
            self.on_change()
        if delegate:
            await delegate.close()
        if model:
            await model.close()
            log.info("unloaded %s", model.config.name)
            del model
            await asyncio.to_thread(allocator.return_freed_memory)

    def _watch(self, engine: SupervisedEngine, spec: ModelSpec) -> None:
        from ...common.pipeline.metrics import ENGINE_UP  # The load has imported it by now.

        def reload() -> None:
            self._reload = self._start_load(lambda: self._load_again(engine, spec))

        ENGINE_UP.set_function(lambda: self.is_ready)
        engine.on_change, engine.on_outdated = self.on_change, reload
        self._watcher = asyncio.create_task(self._fail_after(engine.wait_dead))

    async def _load_again(self, outdated: SupervisedEngine, spec: ModelSpec) -> None:
        if self._engine is not outdated:  # Another load came first.
            return None
        await self._unload()
        while True:
            await loading.wait_until_still(outdated.revision)
            files = outdated.revision.scan()
            try:
                return await self._load(spec)
            except Exception as error:
                if files == outdated.revision.scan():  # Otherwise their writer had only paused.
                    self.failure.set_result(f"its files changed, and no longer load: {error}")
                    return self.on_change()

    async def _fail_after(self, wait_dead: Callable[[], Awaitable[str]]) -> None:
        self.failure.set_result(await wait_dead())
        self.on_change()
