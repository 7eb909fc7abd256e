"""Gives each sequence the memory that its model's layers need, and keeps the prefix cache.

There is a pool for each kind of layer:
- Full attention keeps a block for every `block_size` tokens.
- Sliding attention has blocks of its own, which a sequence gives back as its window leaves them.
- Recurrent layers keep one slot of state. A step reads one slot and writes another, so a failed
  step changes nothing, and the slot that was read can stay behind as a snapshot without a copy.

All three are cached under the same keys. A prefix can be reused if every pool still has its part.
"""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from ..batch.sequence import Chunk, Sequence
from .blocks import BlockPool

PROMPT_TAIL = 8
"""A prompt's snapshot leaves out at least this many tokens. Chat templates often end a prompt with
a few, such as `<think>`, that the next turn's history lacks."""
QUESTION_TAIL = 128
"""A long prompt gets a second snapshot this far from its end. Agents put reminders beside their
last message, and take them out again on the next turn."""


@dataclass(frozen=True, slots=True)
class Hit:
    """The cached memory that a sequence can start from."""

    blocks: list[int]
    num_known: int
    """How many leading blocks full attention has. The other pools may allow fewer to be used."""
    window_blocks: list[int] = field(default_factory=list)
    """The sliding layers' blocks for the end of `blocks`."""
    state: int | None = None


class CacheManager:
    def __init__(
        self,
        block_size: int,
        full: BlockPool,
        *,
        sliding: BlockPool | None = None,
        window: int = 0,
        states: BlockPool | None = None,
    ) -> None:
        """`states` holds two slots or more for each running sequence.

        A `max_idle` of 0 in `full` turns the prefix cache off.
        """
        self.block_size = block_size
        self.full, self.sliding, self.states = full, sliding, states
        self.pools = [pool for pool in (full, sliding, states) if pool]
        self.on_publish: Callable[[Sequence, int], None] = lambda *_: None
        """Called with the index of each block that full attention's cache gains."""
        self._window = window

    def match(self, sequence: Sequence) -> Hit:
        keys, blocks = self._reusable_keys(sequence), []
        for key in keys:
            if (block := self.full.find(key)) is None:
                break
            blocks.append(block)
        count = len(blocks)
        while count:
            state = self.states.find(keys[count - 1]) if self.states else None
            if self.states and state is None:
                count -= 1
                continue
            first = self._first_in_window(count * self.block_size) if self.sliding else count
            found = [self.sliding.find(key) for key in keys[first:count]] if self.sliding else []
            if None not in found:
                window_blocks = [block for block in found if block is not None]
                return Hit(blocks[:count], len(blocks), window_blocks, state)
            count = first + found.index(None)
        return Hit([], len(blocks))

    def is_coming(self, sequence: Sequence, hit: Hit, running: list[Sequence]) -> bool:
        """Whether a running sequence is about to compute more of this one's prefix."""
        keys, size = self._reusable_keys(sequence), self.block_size
        return any(
            len(hit.blocks) < count <= len(keys)
            and other.num_computed < count * size
            and other.block_keys[count - 1 : count] == [keys[count - 1]]
            for other in running
            for count in (hit.num_known + 1, *(end // size for end in other.checkpoints))
        )

    def fits(self, sequence: Sequence, hit: Hit) -> bool:
        num_new = self._blocks_for(len(sequence.token_ids)) - len(hit.blocks)
        num_to_fill_window = max(self._blocks_for(self._window) - len(hit.window_blocks), 1)
        return self.full.has_room(num_new, hit.blocks) and (
            not self.sliding
            or self.sliding.has_room(min(num_new, num_to_fill_window), hit.window_blocks)
        )

    def admit(self, sequence: Sequence, hit: Hit) -> None:
        """Give the sequence its hit, and full attention's blocks for its other tokens."""
        num_tokens, size = len(sequence.token_ids), self.block_size
        self._extend_keys(sequence, num_tokens)
        self.full.share(hit.blocks)
        num_new = self._blocks_for(num_tokens) - len(hit.blocks)
        sequence.blocks = hit.blocks + sorted(self.full.take() for _ in range(num_new))
        sequence.num_computed = len(hit.blocks) * size
        if self.sliding:
            self.sliding.share(hit.window_blocks)
            sequence.num_slid = len(hit.blocks) - len(hit.window_blocks)
            sequence.window_blocks = [0] * sequence.num_slid + hit.window_blocks
        if self.states and self.full.max_idle and sequence.hidden_states is None:
            # Where this prompt parts from an earlier one, the next is likely to part too.
            ends = {hit.num_known * size, (num_tokens - PROMPT_TAIL) // size * size}
            if num_tokens - sequence.num_computed >= 16 * QUESTION_TAIL:
                ends.add((num_tokens - QUESTION_TAIL) // size * size)
            sequence.checkpoints = sorted(end for end in ends if end > sequence.num_computed)
        if self.states and hit.state is not None:
            self.states.share([hit.state])
            sequence.state = hit.state

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Take what a step that computes the sequence up to `num_tokens` writes, if it is there."""
        count = self._blocks_for(num_tokens)
        tables = [(self.full, sequence.blocks)]
        if self.sliding:
            tables.append((self.sliding, sequence.window_blocks))
        if not all(pool.has_room(count - len(table)) for pool, table in tables):
            return False
        for pool, table in tables:
            table += sorted(pool.take() for _ in range(count - len(table)))
        if self.states and sequence.next_state is None:
            sequence.next_state = self.states.take()
        return True

    def commit(self, chunk: Chunk) -> None:
        """After a step: publish what it filled, and let go of the past."""
        sequence, start = chunk.sequence, chunk.start
        if self.states and sequence.num_computed < chunk.end:
            # The new state has read a wrong draft. The next step rereads the part that was right.
            sequence.num_computed = start
            return
        self._extend_keys(sequence, sequence.num_computed)
        keys = sequence.block_keys
        num_full = min(sequence.num_computed // self.block_size, len(keys))
        for index in range(start // self.block_size, num_full):
            if self.full.publish(sequence.blocks[index], keys[index]):
                self.on_publish(sequence, index)
            if self.sliding:
                self.sliding.publish(sequence.window_blocks[index], keys[index])
        if self.sliding:
            first = self._first_in_window(sequence.num_computed)
            self.sliding.release(sequence.window_blocks[sequence.num_slid : first])
            sequence.num_slid = first
        if self.states:
            self._advance_state(self.states, sequence)

    def release(self, sequence: Sequence, *, forget: bool = False) -> None:
        """`forget` also drops the sequence's prefix from the cache."""
        for key in sequence.block_keys if forget else ():
            for pool in self.pools:
                pool.forget(key)
        # Last block first, so that eviction shortens a prefix from its end.
        self.full.release(reversed(sequence.blocks))
        if self.sliding:
            self.sliding.release(reversed(sequence.window_blocks[sequence.num_slid :]))
        if self.states:
            slots = (sequence.next_state, sequence.state)
            self.states.release(slot for slot in slots if slot is not None)
        sequence.blocks, sequence.window_blocks, sequence.checkpoints = [], [], []
        sequence.state = sequence.next_state = sequence.last_snapshot = None
        sequence.num_computed = sequence.num_slid = 0

    def _advance_state(self, states: BlockPool, sequence: Sequence) -> None:
        """Snapshots are kept at the checkpoints, and at the last block that a sequence filled."""
        if sequence.state is not None:
            states.release([sequence.state])
        state = sequence.state = sequence.next_state
        sequence.next_state = None
        count, rest = divmod(sequence.num_computed, self.block_size)
        if rest or state is None or not self.full.max_idle:
            return
        key = sequence.block_keys[count - 1]
        if states.publish(state, key) and sequence.num_computed not in sequence.checkpoints:
            if sequence.last_snapshot:
                states.forget(sequence.last_snapshot)
            sequence.last_snapshot = key

    def _first_in_window(self, position: int) -> int:
        """The first block that the sliding layers read for a token at `position`."""
        return max(position + 1 - self._window, 0) // self.block_size

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        num_tokens = sequence.first_needed
        self._extend_keys(sequence, num_tokens)
        return sequence.block_keys[: num_tokens // self.block_size]

    def _extend_keys(self, sequence: Sequence, num_tokens: int) -> None:
        """A block's key covers all that came before it. A caller cannot forge a collision."""
        if not self.full.max_idle:
            return
        keys, size = sequence.block_keys, self.block_size
        for index in range(len(keys), num_tokens // size):
            parent = keys[-1] if keys else repr((sequence.adapter, sequence.is_long)).encode()
            ids = array("i", sequence.token_ids[index * size : (index + 1) * size]).tobytes()
            keys.append(hashlib.sha256(parent + ids + sequence.salts.get(index, b"")).digest())
