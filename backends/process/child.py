"""The engine's process: `python -m enginebay.backends.process.child SOCKET_FD`."""

import asyncio
import logging
import os
import socket
import sys
from contextlib import aclosing

import uvloop
from msgspec.structs import replace

from ...common.config.schema import ModelConfig, Reporting
from ...common.engine import Engine, GenerateRequest
from ...common.engine.vision import EncodeRequest, RemoteWrite
from ...common.errors import EnginebayError, EngineDead, EngineError, NotServed
from ...common.logs import configure_logging
from .. import start_engine
from .link import (
    Abort,
    Answered,
    CloseGroup,
    Died,
    Failed,
    Link,
    Load,
    Loaded,
    OpenGroup,
    Query,
    Reported,
    Start,
    StartSibling,
    Stepped,
    ToEngine,
)

log = logging.getLogger("enginebay.engine")

REPORT_INTERVAL = 0.05
"""As often as a Kubernetes gateway reads the gauges."""


class Child:
    _engine: Engine

    def __init__(self) -> None:
        self._config: asyncio.Future[ModelConfig] = asyncio.get_running_loop().create_future()
        self._closed = asyncio.Event()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._shared: dict[int, GenerateRequest] = {}
        self._link = Link(ToEngine, self._on_batch, self._closed.set)

    async def run(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: self._link, sock=connection)
        try:
            self._engine = await start_engine(config := await self._config)
            self._link.send(Loaded(self._engine.info))
            death = asyncio.ensure_future(self._engine.wait_dead())
            if config.reporting != Reporting():
                await self._report_until(death)
            died = Died(await death)
        except NotServed as error:
            died = Died(error.reason, is_not_served=True)
        except Exception as error:
            died = Died(str(_translate(error)))
        self._link.send(died)
        self._link.close()
        await self._closed.wait()
        os._exit(1)  # A broken engine's threads and exit handlers may never finish.

    async def _report_until(self, death: asyncio.Future[str]) -> None:
        """Asking now and then costs a step nothing, and gathers the events of many."""
        sent = None
        while not death.done():
            usage, events = self._engine.usage(), self._engine.take_cache_events()
            if events or usage != sent:
                self._link.send(Reported(sent := usage, events))
            await asyncio.sleep(REPORT_INTERVAL)

    def _on_batch(self, messages: list[ToEngine]) -> None:
        for message in messages:
            self._on_message(message)

    def _on_message(self, message: ToEngine) -> None:
        match message:
            case Start(id, request):
                self._start(id, request)
            case OpenGroup(request):
                self._shared[request.group] = request
            case StartSibling(id, group, seed):
                shared = self._shared[group]
                self._start(id, replace(shared, sampling=replace(shared.sampling, seed=seed)))
            case CloseGroup(group):
                del self._shared[group]
            case Abort(id) if id in self._tasks:
                self._tasks[id].cancel()
            case Load(config):
                self._config.set_result(config)
            case _:
                pass

    def _start(self, id: int, request: GenerateRequest | Query) -> None:
        self._tasks[id] = asyncio.create_task(self._serve(id, request))
        self._tasks[id].add_done_callback(lambda _: self._tasks.pop(id))

    async def _serve(self, id: int, request: GenerateRequest | Query) -> None:
        try:
            if isinstance(request, GenerateRequest):
                await self._generate(id, request)
            elif isinstance(request, EncodeRequest):
                self._link.send(Answered(id, await self._engine.encode_images(request)))
            elif isinstance(request, RemoteWrite):
                self._link.send(Answered(id, await self._engine.write_remote(request)))
            else:
                self._link.send(Answered(id, await self._engine.pool(request)))
        except EngineDead as error:
            self._link.send(Died(str(error)))
        except Exception as error:
            translated = _translate(error)
            self._link.send(Failed(id, type(translated).__name__, str(translated)))

    async def _generate(self, id: int, request: GenerateRequest) -> None:
        step = None
        async with aclosing(self._engine.generate(request)) as steps:
            async for step in steps:
                self._link.send(Stepped(id, step))
        if step is None or step.finish_reason is None:
            raise EngineError("the engine dropped the request before it finished")


def _translate(error: Exception) -> EnginebayError:
    if isinstance(error, EnginebayError):
        return error
    log.error("the engine raised an error", exc_info=error)
    return EngineError(f"{type(error).__name__}: {error}")


async def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    await Child().run(connection)


if __name__ == "__main__":
    configure_logging()
    uvloop.run(main())
