"""The HTTP listener."""

import asyncio
import socket
import ssl
from typing import TYPE_CHECKING

from ..hosting.config import Address, ServerConfig
from ..hosting.host import ModelHost

if TYPE_CHECKING:
    from .uvicorn_server import UvicornServer


class HttpServer:
    def __init__(self, config: ServerConfig, address: Address, host: ModelHost) -> None:
        self._config = config
        self._address = address
        self._host = host

    async def start(self) -> None:
        try:
            # The imports take a while, during which gRPC's Health must answer.
            self._runner, listener = await asyncio.to_thread(self._prepare)
        except ssl.SSLError:
            raise OSError("--tls-cert and --tls-key are not a PEM pair; correct them") from None
        self._serving = asyncio.create_task(self._runner.serve([listener]))

    async def stop(self, grace: float) -> None:
        self._runner.request_stop(grace)
        await self._serving

    def _prepare(self) -> tuple["UvicornServer", socket.socket]:
        from .app import build_app
        from .uvicorn_server import UvicornServer

        runner = UvicornServer(build_app(self._config, self._host), self._config.tls)
        return runner, _listen(self._address)


def _listen(address: Address) -> socket.socket:
    """uvicorn could bind the port itself, but exits the process if that fails."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on {address}: {error.strerror}; change --http or --port"
        ) from None
