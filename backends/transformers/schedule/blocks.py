"""Hands out the KV cache's blocks, and remembers what full ones hold: the prefix cache."""

import hashlib
import heapq
from array import array
from collections import OrderedDict

from .sequence import Sequence


class BlockPool:
    """A block is in use, idle (unused, but still cached), free, or fresh (never touched).

    Fresh blocks cost no memory on a CPU, so they are taken only while fewer than `max_idle` blocks
    are idle. A `max_idle` of 0 turns the prefix cache off.
    """

    def __init__(self, num_blocks: int, block_size: int, max_idle: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.num_touched = 0
        self._max_idle = max_idle
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return self.num_blocks - len(self._users)

    def match(self, sequence: Sequence) -> list[int]:
        """The cached blocks that the sequence can start from."""
        blocks = []
        for key in self._reusable_keys(sequence):
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def is_coming(self, sequence: Sequence, index: int, running: list[Sequence]) -> bool:
        """Whether a running sequence is about to compute this one's block at `index`."""
        wanted = self._reusable_keys(sequence)[index : index + 1]
        return bool(wanted) and any(
            other.num_computed < (index + 1) * self.block_size
            and other.block_keys[index : index + 1] == wanted
            for other in running
        )

    def fits(self, sequence: Sequence, cached: list[int]) -> bool:
        num_revived = sum(block in self._idle for block in cached)
        num_new = self._blocks_for(len(sequence.token_ids)) - len(cached)
        return num_new + num_revived <= self.num_available

    def admit(self, sequence: Sequence, cached: list[int]) -> bool:
        """Give the sequence `cached`, and blocks for its other tokens, if there are enough."""
        if not self.fits(sequence, cached):
            return False
        num_new = self._blocks_for(len(sequence.token_ids)) - len(cached)
        for block in cached:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        self._extend_keys(sequence, len(sequence.token_ids))
        sequence.blocks = cached + sorted(self._take() for _ in range(num_new))
        sequence.num_computed = len(cached) * self.block_size
        return True

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        num_new = self._blocks_for(num_tokens) - len(sequence.blocks)
        if num_new > self.num_available:
            return False
        sequence.blocks.extend(self._take() for _ in range(num_new))
        return True

    def publish(self, sequence: Sequence, start: int) -> None:
        """Offer to other sequences the blocks that were filled since position `start`."""
        self._extend_keys(sequence, sequence.num_computed)
        num_full = min(sequence.num_computed // self.block_size, len(sequence.block_keys))
        for index in range(start // self.block_size, num_full):
            key, block = sequence.block_keys[index], sequence.blocks[index]
            if self._block_of.setdefault(key, block) == block:
                self._key_of[block] = key

    def release(self, sequence: Sequence, *, forget: bool = False) -> None:
        # Last block first, so that eviction shortens a prefix from its end.
        for block in reversed(sequence.blocks):
            if forget:
                self._forget(block)
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                heapq.heappush(self._free, block)
        sequence.blocks = []
        sequence.num_computed = 0

    def _take(self) -> int:
        if self._free:
            block = heapq.heappop(self._free)
        elif self._idle and (
            len(self._idle) >= self._max_idle or self.num_touched == self.num_blocks
        ):
            block, _ = self._idle.popitem(last=False)
            self._forget(block)
        else:
            block = self.num_touched
            self.num_touched += 1
        self._users[block] = 1
        return block

    def _forget(self, block: int) -> None:
        if key := self._key_of.pop(block, None):
            del self._block_of[key]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        num_tokens = sequence.first_needed
        self._extend_keys(sequence, num_tokens)
        return sequence.block_keys[: num_tokens // self.block_size]

    def _extend_keys(self, sequence: Sequence, num_tokens: int) -> None:
        """A block's key covers all that came before it. A caller cannot forge a collision."""
        if not self._max_idle:
            return
        keys, size = sequence.block_keys, self.block_size
        for index in range(len(keys), num_tokens // size):
            parent = keys[-1] if keys else repr((sequence.adapter, sequence.is_long)).encode()
            ids = array("i", sequence.token_ids[index * size : (index + 1) * size]).tobytes()
            keys.append(hashlib.sha256(parent + ids + sequence.salts.get(index, b"")).digest())
