"""What surrounds every route, and the one place where an error becomes a status."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...common.budget import BODY_COPIES, LIGHT_BODY_BYTES, count_values
from ...common.errors import EnginebayError, InvalidRequest
from ...common.limits import MIB
from ..hosting.config import ServerConfig
from ..hosting.host import ModelHost
from .access import check_access
from .shared.errors import BodyTooLarge, anthropic_error, openai_error, translate
from .shared.wire import Json

log = logging.getLogger(__name__)

# Probes and load balancers cannot send a token, and learn only whether a model is loaded.
HEALTH_PATH = "/health"
METRICS_PATH = "/metrics"
MESSAGES_PATH = "/v1/messages"
GRACE_SECONDS = 30.0
MIN_RATE = 32 * 1024
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Edge:
    """Checks the caller, reads the body into `request.state.body`, and follows the client."""

    def __init__(self, app: ASGIApp, *, config: ServerConfig, host: ModelHost) -> None:
        self._host = host
        self._app = app
        self._config = config
        self._max_body_bytes = config.max_message_bytes
        self._open_paths = {HEALTH_PATH, METRICS_PATH} if config.public_metrics else {HEALTH_PATH}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_noting_start(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        request = Request(scope, receive)
        try:
            async with AsyncExitStack() as held:
                if scope["path"] not in self._open_paths:
                    check_access(request.headers, self._config)
                    request.state.body = await self._admit(request, held)
                await self._serve_while_connected(scope, receive, send_noting_start)
        except ClientDisconnect:
            log.debug("a client left while sending its request")
        except (Exception, asyncio.CancelledError) as cause:
            error = translate(cause)
            if not has_started:
                await error_response(request, error)(scope, receive, send)

    async def _admit(self, request: Request, held: AsyncExitStack) -> bytes:
        """The body. It stays with its sender until the memory budget has room for it."""
        budget, chunks = self._host.budget, request.stream()
        declared = int(request.headers.get("content-length", 0))
        self._check_size(declared)
        body = bytearray()
        if "transfer-encoding" in request.headers:
            is_whole = await self._read(chunks, body, LIGHT_BODY_BYTES)
            declared = len(body) if is_whole else self._max_body_bytes
        elif not declared:
            return b""
        reservation = await held.enter_async_context(budget.admit_body(declared, is_read=False))
        await self._read(chunks, body, self._max_body_bytes)
        reservation.shrink(BODY_COPIES * len(body))
        await held.enter_async_context(budget.admit_values(count_values(body)))
        return bytes(body)

    async def _read(self, chunks: AsyncIterator[bytes], body: bytearray, up_to: int) -> bool:
        """Whether the body has ended. A sender that dawdles must not keep its reservation."""
        started_at = asyncio.get_running_loop().time()
        while len(body) <= up_to:
            try:
                async with asyncio.timeout_at(started_at + GRACE_SECONDS + len(body) / MIN_RATE):
                    chunk = await anext(chunks, None)
            except TimeoutError:
                raise InvalidRequest(
                    f"the body arrived at under {MIN_RATE // 1024} KiB a second; send it again"
                ) from None
            if chunk is None:
                return True
            body += chunk
            self._check_size(len(body))
        return False

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_body_bytes:
            raise BodyTooLarge(
                f"the body is over the limit of {self._max_body_bytes / MIB:g} MiB; "
                "send less, or raise --max-message-mib"
            )

    async def _serve_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An ASGI server never cancels a route; it only answers `receive` with a disconnect."""
        route = asyncio.ensure_future(self._app(scope, receive, send))
        watcher = asyncio.create_task(_cancel_on_disconnect(route, receive))
        try:
            await route
        except asyncio.CancelledError:
            if not watcher.done():
                raise
        finally:
            watcher.cancel()


def error_response(request: Request, error: EnginebayError) -> Json:
    """The error in the shape of the protocol that the client speaks."""
    is_anthropic = request.scope["path"].startswith(MESSAGES_PATH)
    write = anthropic_error if is_anthropic else openai_error
    return Json(write(error), error.http_status, ERROR_HEADERS.get(error.http_status))


async def _cancel_on_disconnect(route: asyncio.Future[None], receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    route.cancel()
