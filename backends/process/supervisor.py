"""Keeps an engine running: one that dies or hangs is replaced by a new process."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Self, TypeVar

from ...common.config.schema import ModelConfig
from ...common.engine import Engine, GenerateRequest, PoolRequest, Step
from ...common.engine.tensor import Tensor
from ...common.engine.vision import EncodeRequest, ImageEmbedding, RemoteWrite
from ...common.errors import EnginebayError, EngineDead, Interrupted, LoadError
from .handle import EngineProcess, NeverReceived

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_RESTARTS = 5
STABLE_SECONDS = 300.0
"""An engine that lives this long has recovered, and the count of restarts begins again."""


class SupervisedEngine(Engine):
    """Requests that a dying engine was running fail, and new ones wait for its successor."""

    def __init__(self, config: ModelConfig, process: EngineProcess) -> None:
        self.info = process.info
        self.on_change: Callable[[], None] = lambda: None
        """Called when a restart begins, and when it ends."""
        self._config = config
        self._process = process
        self._end: EnginebayError | None = None
        self._changed = asyncio.Event()
        self._num_restarts = 0
        self._supervising = asyncio.create_task(self._supervise())

    @classmethod
    async def start(cls, config: ModelConfig) -> Self:
        """Spawn the child and load the model. Failing or being cancelled leaves nothing behind."""
        return cls(config, await EngineProcess.start(config))

    @property
    def is_restarting(self) -> bool:
        return self._process.is_dead and self._end is None

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        for is_last_try in (False, True):
            try:
                async with aclosing((await self._living()).generate(request)) as steps:
                    async for step in steps:
                        yield step
                return
            except NeverReceived:
                if is_last_try:
                    raise

    async def pool(self, request: PoolRequest) -> Tensor:
        return await self._ask(lambda process: process.pool(request))

    async def encode_images(self, request: EncodeRequest) -> list[ImageEmbedding]:
        return await self._ask(lambda process: process.encode_images(request))

    async def write_remote(self, request: RemoteWrite) -> None:
        await self._ask(lambda process: process.write_remote(request))

    async def wait_dead(self) -> str:
        return await asyncio.shield(self._supervising)

    async def close(self) -> None:
        self._finish(Interrupted("the model was unloaded before this request finished"))
        self._supervising.cancel()
        await asyncio.gather(self._supervising, self._process.close(), return_exceptions=True)

    async def _ask(self, query: Callable[[EngineProcess], Awaitable[T]]) -> T:
        try:
            return await query(await self._living())
        except NeverReceived:
            return await query(await self._living())

    async def _living(self) -> EngineProcess:
        while self.is_restarting:
            await self._changed.wait()
        if self._end:
            raise type(self._end)(str(self._end))
        return self._process

    async def _supervise(self) -> str:
        """Return the cause of the last death, once the engine has died too often."""
        while True:
            born_at = time.monotonic()
            cause = await self._process.wait_dead()
            self._announce()
            if time.monotonic() - born_at > STABLE_SECONDS:
                self._num_restarts = 0
            if last_cause := await self._restart(cause):
                self._finish(EngineDead(f"the engine died: {last_cause}"))
                return last_cause
            self._announce()

    async def _restart(self, cause: str) -> str | None:
        """None once a new process serves. If none will, the reason."""
        from ...common.metrics import ENGINE_RESTARTS  # It is slow to import before a load.

        while self._num_restarts < MAX_RESTARTS:
            self._num_restarts += 1
            ENGINE_RESTARTS.inc()
            attempt = f"{self._num_restarts} of {MAX_RESTARTS}"
            log.error("the engine died, and is being restarted (%s): %s", attempt, cause)
            await self._process.close()  # The new one needs its memory.
            started_at = time.monotonic()
            try:
                self._process = await EngineProcess.start(self._config)
            except (LoadError, OSError) as error:
                cause = str(error)
                continue
            self.info = self._process.info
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
