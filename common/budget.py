"""One memory budget for the requests in flight. Work that does not fit waits for its turn."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

from .errors import Overloaded
from .lanes import HEAVY_TEXT, use_lane
from .limits import MIB, Limits

LIGHT_BODY_BYTES = 128 * 1024
"""The blocking work of a larger request runs in the heavy lane."""
# A body exists as parsed fields, as a prompt, and as that prompt's tokens or files.
BODY_COPIES = 3
BYTES_PER_VALUE = 40
CONTAINER_WEIGHT = 8


@dataclass(eq=False, slots=True)
class Reservation:
    share: "Share"
    num_bytes: int
    is_small: bool
    queued_bytes: int
    """What the request already holds while it waits."""
    granted: asyncio.Future[None]

    def shrink(self, num_bytes: int) -> None:
        """Give back all but `num_bytes`, once the costliest step is over."""
        self.share.release(self, max(self.num_bytes - num_bytes, 0))


Reserving = AbstractAsyncContextManager[Reservation]


class Share:
    """A semaphore that counts bytes.

    Large reservations are granted in their order of arrival. Small ones overtake them, within a
    quarter of the share that large ones never get, so neither kind can starve the other.
    """

    def __init__(self, name: str, capacity: int, max_waiting: int) -> None:
        self.name = name
        self.capacity = capacity
        self.max_waiting = max_waiting
        self._small_bytes = self._large_bytes = 0
        self._waiting: list[Reservation] = []

    @property
    def num_bytes(self) -> int:
        return self._small_bytes + self._large_bytes

    @property
    def largest(self) -> int:
        """Work that needs more than this runs as the only large work."""
        return self.capacity * 3 // 4

    @asynccontextmanager
    async def reserve(self, num_bytes: int, queued_bytes: int = 0) -> AsyncGenerator[Reservation]:
        """Wait for room, or raise `Overloaded` if too much waits already."""
        granted = asyncio.get_running_loop().create_future()
        is_small = num_bytes <= self.capacity // 16
        num_bytes = min(num_bytes, self.largest)
        reservation = Reservation(self, num_bytes, is_small, queued_bytes, granted)
        self._waiting.append(reservation)
        try:
            self._grant()
            if not granted.done():
                self._check_queue(is_small)
                await asyncio.shield(granted)
            yield reservation
        finally:
            if not granted.done():
                self._waiting.remove(reservation)
                reservation.num_bytes = 0
            reservation.shrink(0)

    def release(self, reservation: Reservation, num_bytes: int) -> None:
        self._count(reservation, -num_bytes)
        reservation.num_bytes -= num_bytes
        self._grant()

    def _grant(self) -> None:
        is_large_waiting = False
        for reservation in self._waiting:
            size = reservation.num_bytes
            fits = self.num_bytes + size <= self.capacity
            if not reservation.is_small:
                fits = fits and not is_large_waiting and self._large_bytes + size <= self.largest
                is_large_waiting |= not fits
            elif is_large_waiting:
                fits = fits and self._small_bytes + size <= self.capacity - self.largest
            if fits:
                self._count(reservation, size)
                reservation.granted.set_result(None)
        self._waiting = [waiting for waiting in self._waiting if not waiting.granted.done()]

    def _count(self, reservation: Reservation, num_bytes: int) -> None:
        if reservation.is_small:
            self._small_bytes += num_bytes
        else:
            self._large_bytes += num_bytes

    def _check_queue(self, is_small: bool) -> None:
        queue = [waiting.queued_bytes for waiting in self._waiting if waiting.is_small == is_small]
        if len(queue) > self.max_waiting:
            raise Overloaded(
                f"{len(queue) - 1} requests already wait for memory for their {self.name}; "
                "try again later, or raise max_requests or max_memory_bytes"
            )
        if len(queue) > 1 and sum(queue) > self.largest:
            raise Overloaded(
                f"over {self.largest // MIB} MiB of request {self.name} would be waiting; "
                "try again later, or raise max_memory_bytes"
            )


class MemoryBudget:
    """`max_memory_bytes`, divided among a request's stages.

    A request takes from the shares in the order below, so no two requests can wait for each other.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        eighth = limits.max_memory_bytes // 8
        self.bodies = Share("bodies", 2 * eighth, limits.max_requests)
        self.values = Share("parsed values", eighth, limits.max_requests)
        self.media = Share("media", 4 * eighth, limits.max_requests)
        self.grammars = Share("grammars", eighth, limits.max_requests)

    def admit_body(self, num_bytes: int, *, is_read: bool) -> Reserving:
        """Also chooses the lane of the request's task."""
        # Set either way, as a request can inherit the context of the last one on its connection.
        use_lane(HEAVY_TEXT if num_bytes > LIGHT_BODY_BYTES else None)
        return self.bodies.reserve(BODY_COPIES * num_bytes, num_bytes if is_read else 0)

    def admit_values(self, num_values: int) -> Reserving:
        """For a body that has been read and is about to be parsed."""
        what = f"values in the request (a list or an object counts as {CONTAINER_WEIGHT})"
        self.limits.check("max_body_values", num_values, what)
        return self.values.reserve(BYTES_PER_VALUE * num_values)


def count_values(data: bytes | bytearray) -> int:
    """An upper bound on the JSON values in `data`, found without parsing it."""
    return data.count(b",") + CONTAINER_WEIGHT * (data.count(b"[") + data.count(b"{"))
