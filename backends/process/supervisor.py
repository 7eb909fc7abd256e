"""Keeps an engine running: one that dies or hangs is replaced by a new process."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TypeVar

from ...common.config.revision import Revision
from ...common.config.schema import ModelConfig
from ...common.engine import Engine, GenerateRequest, PoolRequest, Step
from ...common.engine.reports import CacheEvent, Usage
from ...common.engine.tensor import Tensor
from ...common.engine.vision import EncodeRequest, ImageEmbedding, RemoteWrite
from ...common.errors import EnginebayError, EngineDead, FilesChanged, Interrupted, LoadError
from .handle import EngineProcess

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_RESTARTS = 5
STABLE_SECONDS = 300.0
"""An engine that lives this long has recovered, and the count of restarts begins again."""


class SupervisedEngine(Engine):
    """When the engine dies, requests that have had output fail. The rest wait for its successor.

    It answers only from one revision of the model's files. Once it cannot, it fails every request
    and calls `on_outdated`, whose owner must load the whole model again.
    """

    def __init__(self, config: ModelConfig, revision: Revision, process: EngineProcess) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called when a restart begins, and when it ends."""
        self.on_outdated: Callable[[], None] = lambda: None
        self.revision = revision
        self._config = config
        self._end: EnginebayError | None = None
        self._changed = asyncio.Event()
        self._num_restarts = 0
        self._second_try = asyncio.Lock()
        self._last_suspect: EngineProcess | None = None
        """The process that is running a second try, or that died of one."""
        self._adopt(process)
        self._supervising = asyncio.create_task(self._supervise())

    @property
    def is_restarting(self) -> bool:
        return self._process.is_dead and self._end is None

    def check_weights(self) -> None:
        """End, if the weights that the engine may have mapped were overwritten."""
        self._end_if_changed(self.revision.find_overwritten)

    def check_files(self) -> None:
        """End, if opening the model's files by name would no longer give this revision."""
        self._end_if_changed(self.revision.find_changed)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        async def begin(process: EngineProcess) -> tuple[Step, AsyncGenerator[Step, None]]:
            steps = process.generate(request)
            return await anext(steps), steps

        modalities = frozenset(item.modality for item in request.media)
        kind = (request.grammar is not None, modalities, request.adapter)
        if request.disaggregation:  # No second try: its prefill may have given the cache away.
            first, steps = await self._try(await self._living(), kind, begin)
        else:
            first, steps = await self._ask(kind, begin)
        async with aclosing(steps):
            yield first
            async for step in steps:
                yield step

    async def pool(self, request: PoolRequest) -> Tensor:
        return await self._ask(request.output, lambda process: process.pool(request))

    async def encode_images(self, request: EncodeRequest) -> list[ImageEmbedding]:
        return await self._ask(EncodeRequest, lambda process: process.encode_images(request))

    async def write_remote(self, request: RemoteWrite) -> None:
        await self._ask(RemoteWrite, lambda process: process.write_remote(request))

    def usage(self) -> Usage | None:
        return self._process.usage()

    async def follow_cache(self) -> AsyncGenerator[list[CacheEvent], None]:
        """`CacheMirror.follow`, through every restart. It raises once the model has ended."""
        while True:
            async for events in (await self._living()).cache.follow():
                yield events

    async def wait_dead(self) -> str:
        return await asyncio.shield(self._supervising)

    async def close(self) -> None:
        self._finish(Interrupted("the model was unloaded before this request finished"))
        self._supervising.cancel()
        await asyncio.gather(self._supervising, self._process.close(), return_exceptions=True)
        self.revision.close()

    async def _ask(self, kind: Hashable, query: Callable[[EngineProcess], Awaitable[T]]) -> T:
        """The first answer to a request, which gets a second try if the engine dies before it."""
        with suppress(EngineDead):
            return await self._try(await self._living(), kind, query)
        # One of these requests may be what killed the engine, so they start one at a time.
        async with self._second_try:
            self._last_suspect = process = await self._living()
            try:
                return await self._try(process, kind, query)
            finally:
                self._last_suspect = process if process.is_dead else None

    async def _try(
        self, process: EngineProcess, kind: Hashable, query: Callable[[EngineProcess], Awaitable[T]]
    ) -> T:
        """The first grammar, image or adapter may make either process open the files again."""
        if kind in self._kinds_served:
            return await query(process)
        self.check_files()
        answer = await query(process)
        self.check_files()
        self.raise_if_ended()
        self._kinds_served.add(kind)
        return answer

    async def _living(self) -> EngineProcess:
        while self.is_restarting:
            await self._changed.wait()
        self.raise_if_ended()
        return self._process

    def raise_if_ended(self) -> None:
        if self._end:
            raise type(self._end)(str(self._end))

    def _adopt(self, process: EngineProcess) -> None:
        self._process, self.info = process, process.info
        self._kinds_served: set[Hashable] = set()
        process.before_delivery = self.check_weights

    def _end_if_changed(self, find: Callable[[], Path | None]) -> None:
        if self._end is None and (path := find()):
            log.warning("%s changed on disk, so the whole model is loaded again", path)
            error = FilesChanged(
                f"the model's file {path.name} changed on disk, and the model is being loaded "
                "again; send the request again"
            )
            self._finish(error)
            self._process.fail_all(error)
            self._supervising.cancel()
            self.on_outdated()

    async def _supervise(self) -> str:
        """Return the cause of the last death, once the engine has died too often."""
        is_repeat = False
        while True:
            born_at = time.monotonic()
            cause = await self._process.wait_dead()
            self._announce()
            # A request that kills the engine on both of its tries uses up only one restart.
            is_repeat = self._last_suspect is self._process and not is_repeat
            self._num_restarts -= is_repeat
            if time.monotonic() - born_at > STABLE_SECONDS:
                self._num_restarts = 0
            if last_cause := await self._restart(cause):
                self._finish(EngineDead(f"the engine died: {last_cause}"))
                return last_cause
            self._announce()

    async def _restart(self, cause: str) -> str | None:
        """None once a new process serves. If none will, the reason."""
        # It is slow to import before a load.
        from ...common.pipeline.metrics import ENGINE_RESTARTS

        while self._num_restarts < MAX_RESTARTS:
            self._num_restarts += 1
            ENGINE_RESTARTS.inc()
            attempt = f"{self._num_restarts} of {MAX_RESTARTS}"
            log.error("the engine died, and is being restarted (%s): %s", attempt, cause)
            self.check_files()  # If they changed, this task is cancelled at its next wait.
            await self._process.close()  # The new one needs its memory.
            started_at = time.monotonic()
            try:
                self._adopt(await EngineProcess.start(self._config))
            except (LoadError, OSError) as error:
                cause = str(error)
                continue
            self.check_files()
            log.info("restarted the engine in %.1f s", time.monotonic() - started_at)
            return None
        return f"{cause}; {MAX_RESTARTS} restarts did not help"

    def _finish(self, error: EnginebayError) -> None:
        self._end = self._end or error
        self._changed.set()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
        self.on_change()
