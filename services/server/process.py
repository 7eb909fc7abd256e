"""A server process's life: listen, load, serve, drain."""

import asyncio
import logging
import os
import signal
from typing import Protocol

from ...common.config.schema import Reporting
from ...common.errors import LoadError
from ..hosting.config import Address, ServerConfig
from ..hosting.host import ModelHost
from .grpc_server import GrpcServer
from .parent_watch import wait_for_parent_exit

log = logging.getLogger(__name__)

DRAIN_SECONDS = 5.0
# Enough for open requests to be told that the engine died, or that nobody is left to listen.
LAST_WORDS_SECONDS = 1.0
EXAMPLES = {
    "generate": """chat/completions -d '{"messages": [{"role": "user", "content": "Hi"}]}'""",
    "embed": """embeddings -d '{"input": "Hi"}'""",
    "rerank": """rerank -d '{"query": "Hi", "documents": ["Hello", "Bye"]}'""",
}


class Listener(Protocol):
    async def start(self) -> None:
        """Return once the port is open, or raise an `OSError` that says why it is not."""

    async def stop(self, grace: float) -> None:
        """Refuse new requests, and cut those still open after `grace` seconds."""


async def serve(config: ServerConfig) -> int:
    """Run until told to stop or unable to go on, and return the exit status.

    LocalAI quotes the last line of stderr, so a failure is logged after everything else.
    """
    parent = os.getppid()
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    host = ModelHost(config.engine, Reporting(usage=bool(config.http), cache_events=config.router))
    try:
        listeners = await _listen(config, host)
    except OSError as error:
        log.error("%s", error)
        return 1

    stop = asyncio.create_task(signalled.wait())
    orphaned = asyncio.create_task(wait_for_parent_exit(parent, by_default=config.spec is None))
    failed = asyncio.create_task(_run_until_failure(config, host))
    await asyncio.wait([stop, orphaned, failed], return_when=asyncio.FIRST_COMPLETED)
    failure = failed.result() if failed.done() else None
    failed.cancel()

    log.info("stopping")
    host.cancel_loads()
    grace = DRAIN_SECONDS if stop.done() else LAST_WORDS_SECONDS
    await asyncio.gather(*(listener.stop(grace) for listener in listeners))
    await host.free()
    if failure:
        log.error("%s", failure)
    return 1 if failure else 0


async def _listen(config: ServerConfig, host: ModelHost) -> list[Listener]:
    listeners: list[Listener] = []
    if config.grpc:
        listeners.append(GrpcServer(config, config.grpc, host))
    if config.http:
        from ..http.server import HttpServer

        listeners.append(HttpServer(config, config.http, host))
    for listener in listeners:
        await listener.start()
    for protocol, address in (("gRPC", config.grpc), ("HTTP", config.http)):
        if address is None:
            continue
        log.info("listening for %s on %s", protocol, address)
        if not (address.is_loopback or config.token):
            log.warning(
                "%s is beyond loopback and no token is set, so anyone who can reach it can use "
                "it; set --api-key or LOCALAI_GRPC_AUTH_TOKEN, or keep it on a private network",
                address,
            )
    return listeners


async def _run_until_failure(config: ServerConfig, host: ModelHost) -> str:
    if config.spec:
        try:
            await host.load(config.spec)
        except LoadError as error:
            return f"cannot load {config.spec.model}: {error}"
        if config.http:
            _show_how_to_call(config, host.model.config.checkpoint.task)
    return f"the engine died: {await asyncio.shield(host.failure)}"


def _show_how_to_call(config: ServerConfig, task: str) -> None:
    assert config.http
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.http.host, config.http.host)
    url = f"{'https' if config.tls else 'http'}://{Address(host, config.http.port)}/v1"
    header = ' -H "Authorization: Bearer $KEY"' if config.token else ""
    log.info("ready at %s; try: curl%s %s/%s", url, header, url, EXAMPLES.get(task, "models"))
