"""Replies: one JSON document, or a stream of server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...common.errors import EnginebayError
from .errors import translate

JsonObject = dict[str, Any]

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
    """Sends the status only with the first event, so that an earlier error keeps its own status.

    A later error ends the stream with whatever `write_failure` makes of it.
    """

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        write_failure: Callable[[EnginebayError], bytes],
    ) -> None:
        super().__init__()
        self._events = events
        self._write_failure = write_failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = b""
        async with aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            try:
                await send({"type": "http.response.body", "body": first, "more_body": True})
                async for event in events:
                    await send({"type": "http.response.body", "body": event, "more_body": True})
            except (Exception, asyncio.CancelledError) as cause:
                ending = self._write_failure(translate(cause))
        await send({"type": "http.response.body", "body": ending})


class Holding(Response):
    """Builds a response and sends it, all within a context such as a reservation of memory."""

    def __init__(
        self, context: AbstractAsyncContextManager[Any], build: Callable[[], Awaitable[Response]]
    ) -> None:
        super().__init__()
        self._context = context
        self._build = build

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._context:
            await (await self._build())(scope, receive, send)


def data_event(data: JsonObject) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(data: JsonObject) -> bytes:
    """The Responses and Messages APIs repeat each event's `type` as its name."""
    return b"event: %b\n%b" % (data["type"].encode(), data_event(data))
