"""Sends a message to a prefill server's PULL socket."""

import asyncio
import logging
from collections.abc import Iterable

import zmq
import zmq.asyncio

from ...common.config.destinations import Destination
from ...common.errors import EnginebayError
from .frames import Frames

log = logging.getLogger(__name__)


class Unreachable(EnginebayError):
    grpc_status = "UNAVAILABLE"
    http_status = 503


class Pusher:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._context = zmq.asyncio.Context.instance()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._background: set[asyncio.Task[None]] = set()

    async def push(self, messages: Iterable[tuple[Destination, Frames]]) -> None:
        """Send each message. A destination that fails does not hold up the others."""
        pushes = (self._push(destination, frames) for destination, frames in messages)
        for error in await asyncio.gather(*pushes, return_exceptions=True):
            if error:
                raise error

    def push_later(self, messages: Iterable[tuple[Destination, Frames]]) -> None:
        """Send in the background. An error report must not wait on a lost destination."""
        task = asyncio.create_task(self._push_or_log(list(messages)))
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def _push_or_log(self, messages: list[tuple[Destination, Frames]]) -> None:
        try:
            await self.push(messages)
        except Unreachable as error:
            log.warning("an error was not delivered: %s", error)

    async def _push(self, destination: Destination, frames: Frames) -> None:
        # A socket for each message: one that was kept could hand it to a dead connection.
        with self._context.socket(zmq.PUSH) as socket:
            socket.immediate = True  # Otherwise a send succeeds with nobody listening.
            socket.ipv6 = destination.host.version == 6
            socket.linger = 0
            socket.connect(f"tcp://{destination}")
            try:
                async with asyncio.timeout(self._timeout):
                    await socket.send_multipart(frames, copy=False)
            except TimeoutError:
                raise Unreachable(
                    f"no prefill server took the embeddings at {destination} within "
                    f"{self._timeout:g} s; check the route to it, or raise encoder_send_timeout"
                ) from None
            socket.linger = round(self._timeout * 1000)  # Time for the bytes to leave.
