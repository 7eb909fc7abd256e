"""Replies: one JSON document, or a stream of server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ....common.errors import EnginebayError
from .errors import translate

JsonObject = dict[str, Any]

KEEP_ALIVE_SECONDS = 2.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# JSON allows these in a string, but a client that reads events with `splitlines` breaks at them.
LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class EventStream(Response):
    """Sends the status only with the first event, so that an earlier error keeps its own status.

    A later error ends the stream with whatever `write_failure` makes of it. Clients hang up on
    silence, so once the request `is_accepted`, `write_keep_alive` fills any long pause.
    """

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        *,
        is_accepted: Callable[[], bool],
        write_keep_alive: Callable[[], bytes],
        write_failure: Callable[[EnginebayError], bytes],
    ) -> None:
        super().__init__()
        self._events = events
        self._is_accepted = is_accepted
        self._write_keep_alive = write_keep_alive
        self._write_failure = write_failure
        self._sending = asyncio.Lock()
        self._num_sent = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = b""
        keeper = asyncio.create_task(self._keep_alive(send))
        try:
            async with aclosing(self._events) as events:
                async for event in events:
                    await self._send(send, event)
        except (Exception, asyncio.CancelledError) as cause:
            if not self._num_sent:
                raise
            ending = self._write_failure(translate(cause))
        finally:
            keeper.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _keep_alive(self, send: Send) -> None:
        """The first wait also lets an engine refuse a prompt before the status is spent."""
        while True:
            num_sent = self._num_sent
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if num_sent == self._num_sent and self._is_accepted() and not self._sending.locked():
                await self._send(send, self._write_keep_alive())

    async def _send(self, send: Send, data: bytes) -> None:
        async with self._sending:
            if not self._num_sent:
                start = {"status": 200, "headers": STREAM_HEADERS}
                await send({"type": "http.response.start", **start})
            self._num_sent += 1
            await send({"type": "http.response.body", "body": data, "more_body": True})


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
    line = msgspec.json.encode(data)
    for character, escape in LINE_BREAKS.items():
        line = line.replace(character, escape)
    return b"data: %b\n\n" % line


def named_event(data: JsonObject) -> bytes:
    """The Responses and Messages APIs repeat each event's `type` as its name."""
    return b"event: %b\n%b" % (data["type"].encode(), data_event(data))
