"""Notes what the prefix cache gains and loses. The step thread writes, and the loop reads."""

from collections import deque

from ....common.engine.reports import BlocksRemoved, BlocksStored, CacheEvent
from ..batch.sequence import Sequence
from .memory import CacheManager


class Journal:
    def __init__(self, default_adapter: str | None) -> None:
        self._adapter = default_adapter
        self._events: deque[CacheEvent] = deque()

    def watch(self, memory: CacheManager) -> None:
        def note_stored(sequence: Sequence, index: int) -> None:
            if sequence.adapter == self._adapter and index not in sequence.salts:
                keys, size = sequence.block_keys, memory.block_size
                parent = _short(keys[index - 1]) if index else None
                token_ids = sequence.token_ids[index * size : (index + 1) * size]
                self._events.append(BlocksStored(parent, [_short(keys[index])], token_ids))

        memory.on_publish = note_stored
        memory.full.on_drop = lambda key: self._events.append(BlocksRemoved([_short(key)]))

    def take(self) -> list[CacheEvent]:
        return [self._events.popleft() for _ in range(len(self._events))]


def _short(key: bytes) -> int:
    return int.from_bytes(key[:8])
