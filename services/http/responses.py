"""JSON, server-sent events and errors, as OpenAI's clients read them."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class EventStream(Response):
    """Sends the status only with the first event, so that an error before it keeps its own."""

    def __init__(self, events: AsyncGenerator[Any, None]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            await send(event_message(first))
            async for event in events:
                await send(event_message(event))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def event_message(event: Any, more_body: bool = True) -> dict[str, Any]:
    body = b"data: %b\n\n" % msgspec.json.encode(event)
    return {"type": "http.response.body", "body": body, "more_body": more_body}


def error_body(status: int, message: str, code: str | None) -> dict[str, Any]:
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(
    status: int, message: str, code: str | None = None, headers: Mapping[str, str] | None = None
) -> Json:
    return Json(error_body(status, message, code), status, headers or ERROR_HEADERS.get(status))
