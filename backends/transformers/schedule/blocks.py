"""Hands out numbered blocks of a cache, and remembers by key what the finished ones hold."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    """A block is in use, idle (unused, but still cached), free, or fresh (never touched).

    Fresh blocks cost no memory on a CPU, so they are taken only while fewer than `max_idle` blocks
    are idle.
    """

    def __init__(self, num_blocks: int, max_idle: int) -> None:
        self.num_blocks = num_blocks
        self.max_idle = max_idle
        self.num_touched = 0
        self.on_drop: Callable[[bytes], None] = lambda _: None
        """Called with each key that `find` stops knowing."""
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return self.num_blocks - len(self._users)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def has_room(self, num_new: int, cached: Iterable[int] = ()) -> bool:
        """Whether `num_new` blocks can be taken after the `cached` ones are shared."""
        return num_new + sum(block in self._idle for block in cached) <= self.num_available

    def take(self) -> int:
        if self._free:
            block = heapq.heappop(self._free)
        elif self._idle and (
            len(self._idle) >= self.max_idle or self.num_touched == self.num_blocks
        ):
            block, _ = self._idle.popitem(last=False)
            self._drop(block)
        else:
            block = self.num_touched
            self.num_touched += 1
        self._users[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def release(self, blocks: Iterable[int]) -> None:
        """The blocks that become idle will be evicted in this order."""
        for block in blocks:
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                heapq.heappush(self._free, block)

    def publish(self, block: int, key: bytes) -> bool:
        """Let `find` give this block for `key`, unless another block already holds the same."""
        if key in self._block_of:
            return False
        self._block_of[key], self._key_of[block] = block, key
        return True

    def forget(self, key: bytes) -> None:
        if (block := self.find(key)) is None:
            return
        self._drop(block)
        if block in self._idle:
            del self._idle[block]
            heapq.heappush(self._free, block)

    def _drop(self, block: int) -> None:
        key = self._key_of.pop(block)
        del self._block_of[key]
        self.on_drop(key)
