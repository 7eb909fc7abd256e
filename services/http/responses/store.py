"""Recent responses, kept in memory within a limit of bytes and of time."""

import asyncio
from dataclasses import dataclass
from typing import Self

import msgspec

from ....common.limits import Limits
from ..errors import NotFound
from ..wire import JsonObject

OVERHEAD_BYTES = 256
"""About what Python spends on an item, or on a response, beyond its JSON."""


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """It holds JSON and not objects, so that its size in memory is known."""

    id: str
    response: bytes
    history: tuple[bytes, ...]
    """Every item of the conversation, this response's output included.

    A response shares these with its predecessor and does not point to it, so either may go first.
    """
    output: dict[str, bytes]
    """The output's items, by id."""

    @classmethod
    def encode(cls, response: JsonObject, history: tuple[bytes, ...]) -> Self:
        output = {item["id"]: msgspec.json.encode(item) for item in response["output"]}
        whole = (*history, *output.values())
        return cls(response["id"], msgspec.json.encode(response), whole, output)

    @property
    def num_bytes(self) -> int:
        """An upper bound, as it counts shared items in full."""
        return sum(len(data) + OVERHEAD_BYTES for data in (self.response, *self.history))


class ResponseStore:
    """Only the event loop changes it. Threads may read it."""

    def __init__(self) -> None:
        self._responses: dict[str, tuple[StoredResponse, asyncio.TimerHandle]] = {}
        self._items: dict[str, bytes] = {}
        self._num_bytes = 0

    def put(self, stored: StoredResponse, limits: Limits) -> bool:
        """Make room by dropping the oldest. False if `stored` alone is over the limit."""
        size = stored.num_bytes
        if size > limits.max_stored_bytes or not limits.max_stored_seconds:
            return False
        while self._num_bytes + size > limits.max_stored_bytes:
            self.discard(next(iter(self._responses)))
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(limits.max_stored_seconds, self.discard, stored.id)
        self._responses[stored.id] = stored, expiry
        self._items |= stored.output
        self._num_bytes += size
        return True

    def discard(self, id: str) -> None:
        stored, expiry = self._responses.pop(id)
        expiry.cancel()
        for item_id in stored.output:
            del self._items[item_id]
        self._num_bytes -= stored.num_bytes

    def get(self, id: str) -> StoredResponse:
        if (entry := self._responses.get(id)) is None:
            raise _not_found("response", id)
        return entry[0]

    def get_item(self, id: str) -> bytes:
        if (item := self._items.get(id)) is None:
            raise _not_found("item", id)
        return item


def _not_found(what: str, id: str) -> NotFound:
    return NotFound(
        f"no {what} with the id {id[:100]!r} is stored; it had store: false, was deleted, or fell "
        "outside max_stored_seconds or max_stored_bytes. Send the conversation's items as input"
    )
