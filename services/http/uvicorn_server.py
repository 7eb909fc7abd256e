"""uvicorn on a loop, and in a process, that it does not own."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Generator

import uvicorn
from starlette.types import ASGIApp

from ..hosting.config import Tls

# Longer than clients and load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
LAST_WORDS_SECONDS = 0.2


class UvicornServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: Tls | None) -> None:
        config = uvicorn.Config(
            app,
            ssl_certfile=tls and tls.certificate,
            ssl_keyfile=tls and tls.key,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            # httptools drops the body of a request that offers an upgrade, as Java's clients do.
            http="h11",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            access_log=False,  # The core logs each request.
        )
        config.load()
        logging.getLogger("uvicorn.error").addFilter(_is_not_about_upgrades)
        super().__init__(config)

    def request_stop(self, grace: float) -> None:
        self.config.timeout_graceful_shutdown = grace  # pyright: ignore[reportAttributeAccessIssue]
        self.should_exit = True

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        # uvicorn cancels what outlasts the grace, but gives it no time to tell the client.
        if tasks := self.server_state.tasks:
            await asyncio.wait(tasks, timeout=LAST_WORDS_SECONDS)


def _is_not_about_upgrades(record: logging.LogRecord) -> bool:
    """Declining an upgrade is normal, yet uvicorn warns of it twice for each request.

    Only their text tells these from the warnings worth keeping, such as that of a malformed
    request. If uvicorn rewords them, the log gets noisier and a test fails.
    """
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))
