"""What surrounds every route, and the one place where errors become responses."""

import asyncio
import logging

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...common.errors import EnginebayError, Interrupted, InvalidRequest, WrongModel
from ...common.grpc_auth import is_authorized
from ...common.limits import MIB
from .responses import error_body, error_response, event_message

log = logging.getLogger(__name__)

# Probes and load balancers cannot send a token, and learn only whether a model is loaded.
HEALTH_PATH = "/health"


class Unauthorized(EnginebayError):
    http_status = 401


class BodyTooLarge(InvalidRequest):
    http_status = 413


ERROR_CODES = {Unauthorized: "invalid_api_key", WrongModel: "model_not_found"}


class Edge:
    """Checks the token, reads the body into `request.state.body`, and follows the client."""

    def __init__(self, app: ASGIApp, *, token: str, max_body_bytes: int) -> None:
        self._app = app
        self._token = token
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_noting_start(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            request = Request(scope, receive)
            if scope["path"] != HEALTH_PATH:
                self._check_token(request.headers)
                request.state.body = await self._read(request)
            await self._serve_while_connected(scope, receive, send_noting_start)
        except ClientDisconnect:
            log.debug("a client left while sending its request")
        except (Exception, asyncio.CancelledError) as cause:
            error = _translate(cause)
            details = error.http_status, str(error), ERROR_CODES.get(type(error))
            if has_started:  # An event stream, which now ends without its "[DONE]".
                await send(event_message(error_body(*details), more_body=False))
            else:
                await error_response(*details)(scope, receive, send)

    def _check_token(self, headers: Headers) -> None:
        offered = headers.get("authorization", "").encode("latin-1").decode(errors="replace")
        if self._token and not is_authorized(offered, self._token):
            raise Unauthorized("invalid token; send the header 'Authorization: Bearer TOKEN'")

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            self._check_size(size := size + len(chunk))
        return b"".join(chunks)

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


async def _cancel_on_disconnect(route: asyncio.Future[None], receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    route.cancel()


def _translate(error: BaseException) -> EnginebayError:
    if isinstance(error, EnginebayError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return Interrupted("the server stopped before this request finished")
    log.error("a request hit a bug", exc_info=error)
    return EnginebayError(f"internal error: {type(error).__name__}; see the server's log")
