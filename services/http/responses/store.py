"""Recent responses, kept in memory within a limit of bytes and of time."""

import asyncio
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from ....common.limits import Limits
from ..shared.errors import NotFound
from ..shared.wire import JsonObject

OVERHEAD_BYTES = 256
"""About what Python spends on an item, or on a response, beyond its JSON."""
POINTER_BYTES = 8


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
    def own_bytes(self) -> int:
        """What it takes beside its items."""
        return _size(self.response) + POINTER_BYTES * len(self.history)


@dataclass(slots=True)
class _SharedItem:
    data: bytes
    num_uses: int = 0


class ResponseStore:
    """Equal items are held and counted once, whether a turn recalled them or sent them again.

    So a response has no fixed size, which a library's cache would need. Only the event loop changes
    the store. Threads may read it.
    """

    def __init__(self) -> None:
        self._responses: dict[str, tuple[StoredResponse, asyncio.TimerHandle]] = {}
        self._items: dict[str, bytes] = {}
        self._shared: dict[bytes, _SharedItem] = {}
        self.num_bytes = 0

    def put(self, stored: StoredResponse, limits: Limits) -> bool:
        """Make room by dropping the oldest. False if `stored` alone is over the limit."""
        size = stored.own_bytes + sum(map(_size, set(stored.history)))
        if size > limits.max_stored_bytes or not limits.max_stored_seconds:
            return False
        stored = replace(stored, history=tuple(map(self._hold, stored.history)))
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(limits.max_stored_seconds, self.discard, stored.id)
        self._responses[stored.id] = stored, expiry
        self._items |= stored.output
        self.num_bytes += stored.own_bytes
        while self.num_bytes > limits.max_stored_bytes:
            self.discard(next(iter(self._responses)))
        return True

    def discard(self, id: str) -> None:
        stored, expiry = self._responses.pop(id)
        expiry.cancel()
        for item_id in stored.output:
            del self._items[item_id]
        for data in stored.history:
            self._release(data)
        self.num_bytes -= stored.own_bytes

    def get(self, id: str) -> StoredResponse:
        if (entry := self._responses.get(id)) is None:
            raise _not_found("response", id)
        return entry[0]

    def get_item(self, id: str) -> bytes:
        if (item := self._items.get(id)) is None:
            raise _not_found("item", id)
        return item

    def _hold(self, data: bytes) -> bytes:
        """The store's own copy of an item."""
        item = self._shared.setdefault(data, _SharedItem(data))
        item.num_uses += 1
        if item.num_uses == 1:
            self.num_bytes += _size(data)
        return item.data

    def _release(self, data: bytes) -> None:
        item = self._shared[data]
        item.num_uses -= 1
        if not item.num_uses:
            del self._shared[data]
            self.num_bytes -= _size(data)


def _size(data: bytes) -> int:
    return len(data) + OVERHEAD_BYTES


def _not_found(what: str, id: str) -> NotFound:
    return NotFound(
        f"no {what} with the id {id[:100]!r} is stored; it had store: false, was deleted, or fell "
        "outside max_stored_seconds or max_stored_bytes. Send the conversation's items as input"
    )
