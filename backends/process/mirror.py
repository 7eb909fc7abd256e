"""The front's copy of an engine's prefix cache, which any number of subscribers can follow.

A router learns one block size for a model, and engines cut anything from 1 token to 128. So the
copy is cut again, into blocks of one size that are named by their tokens.
"""

import asyncio
from array import array
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from itertools import islice

import xxhash

from ...common.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent

BLOCK_SIZE = 16
BLOCK_BYTES = 4 * BLOCK_SIZE
MAX_BACKLOG = 1 << 16
"""Changes kept for subscribers. One that falls further behind is sent the whole cache again."""
MAX_BATCH = 512


@dataclass(slots=True)
class Block:
    hash: int
    parent: "Block | None"
    tokens: bytes
    num_holders: int = 0
    """Its children, and the engine's blocks that end in it. So no block outlives its parent."""


@dataclass(slots=True)
class EngineBlock:
    last: Block | None
    """The last whole block up to this one's end."""
    rest: bytes
    """The tokens after that."""
    num_copies: int = 0


Change = Block | int
"""A block that was stored, or the hash of one that was removed."""


class CacheMirror:
    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        """Parents come before their children."""
        self._engine_blocks: dict[int, EngineBlock] = {}
        self._backlog: deque[Change] = deque(maxlen=MAX_BACKLOG)
        self._num_changes = 0
        self._changed = asyncio.Event()
        self._is_closed = False

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            match event:
                case BlocksStored():
                    self._store(event)
                case BlocksRemoved(hashes):
                    self._remove(hashes)
                case CacheCleared():
                    self._blocks, self._engine_blocks = {}, {}
                    self._backlog.clear()
                    self._num_changes += 1  # It is not in the backlog, so everyone starts anew.
        self._changed.set()
        self._changed.clear()

    def close(self) -> None:
        self._is_closed = True
        self.apply([CacheCleared()])

    async def follow(self) -> AsyncGenerator[list[CacheEvent], None]:
        """A clearing, all that the cache holds, then each change, until the engine has ended."""
        num_seen = -1
        while True:
            if (num_new := self._num_changes - num_seen) > len(self._backlog):
                changes, num_seen = list(self._blocks.values()), self._num_changes
                yield [CacheCleared()]
            elif num_new:
                changes = list(islice(reversed(self._backlog), num_new))[::-1]
                num_seen = self._num_changes
            elif self._is_closed:
                return
            else:
                await self._changed.wait()
                continue
            for start in range(0, len(changes), MAX_BATCH):
                yield _as_events(changes[start : start + MAX_BATCH])

    def _store(self, event: BlocksStored) -> None:
        before = EngineBlock(None, b"")
        if event.parent is not None and not (before := self._engine_blocks.get(event.parent)):
            return  # It follows a block that was not reported.
        tokens = array("I", event.token_ids).tobytes()
        size = len(tokens) // len(event.hashes)
        for index, hash in enumerate(event.hashes):
            if hash not in self._engine_blocks:
                own = tokens[index * size : (index + 1) * size]
                self._engine_blocks[hash] = self._extend(before.last, before.rest + own)
            before = self._engine_blocks[hash]
            before.num_copies += 1

    def _extend(self, last: Block | None, tokens: bytes) -> EngineBlock:
        while len(tokens) >= BLOCK_BYTES:
            own, tokens = tokens[:BLOCK_BYTES], tokens[BLOCK_BYTES:]
            # The protocol's hashes are signed.
            hash = xxhash.xxh3_64_intdigest(own, seed=last.hash if last else 0) >> 1
            if hash not in self._blocks:
                self._blocks[hash] = Block(hash, _hold(last), own)
                self._note(self._blocks[hash])
            last = self._blocks[hash]
        return EngineBlock(_hold(last), tokens)

    def _remove(self, hashes: list[int]) -> None:
        for hash in hashes:
            if found := self._engine_blocks.get(hash):
                found.num_copies -= 1
                if not found.num_copies:
                    self._release(self._engine_blocks.pop(hash).last)

    def _release(self, block: Block | None) -> None:
        while block:
            block.num_holders -= 1
            if block.num_holders:
                return
            self._note(self._blocks.pop(block.hash).hash)
            block = block.parent

    def _note(self, change: Change) -> None:
        self._backlog.append(change)
        self._num_changes += 1


def _hold(block: Block | None) -> Block | None:
    if block:
        block.num_holders += 1
    return block


def _as_events(changes: Iterable[Change]) -> list[CacheEvent]:
    """Neighbouring removals share an event, and so do a block and its child."""
    events: list[CacheEvent] = []
    for change in changes:
        last = events[-1] if events else None
        if isinstance(change, int):
            if not isinstance(last, BlocksRemoved):
                events.append(last := BlocksRemoved([]))
            last.hashes.append(change)
            continue
        parent = change.parent.hash if change.parent else None
        if not (isinstance(last, BlocksStored) and last.hashes[-1] == parent):
            events.append(last := BlocksStored(parent, [], []))
        last.hashes.append(change.hash)
        last.token_ids.extend(array("I", change.tokens))
    return events
