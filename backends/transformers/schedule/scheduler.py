"""Decides what each step computes. It touches no tensor."""

from collections import Counter
from dataclasses import dataclass

from ..batch.sequence import Chunk, Sequence
from .memory import CacheManager, Hit


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLimits:
    max_num_seqs: int
    max_tokens: int
    max_logit_rows: int
    """Rows of logits, beyond one a sequence: each is as wide as the vocabulary."""
    splits_prompts: bool = True
    splits_media: bool = True
    rope_switch: int | None = None
    """A sequence that grows past this length must be computed again from its start."""


class Scheduler:
    """Every decoding sequence advances at each step, and prompts share the tokens left over.

    Prompts go by deadline: the count of prompt tokens computed before they arrived, plus their own.
    So a short prompt overtakes a long one, but only for as long as the long one would have taken.

    Places and blocks are shared by request. One with many sequences uses what is spare, and gives
    way to a request that has fewer running.
    """

    def __init__(self, memory: CacheManager, limits: StepLimits) -> None:
        self.memory = memory
        self.limits = limits
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self._clock = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self._follow_rope_switch(sequence)
        num_cached = len(self.memory.match(sequence).blocks) * self.memory.block_size
        sequence.deadline = self._clock + len(sequence.token_ids) - num_cached
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, *, forget: bool = False) -> None:
        """Drop the sequence, if it is still here. `forget` keeps its blocks out of the cache."""
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self.memory.release(sequence, forget=forget)
        sequence.model_kwargs = None

    def schedule(self) -> list[Chunk]:
        for sequence in list(self.running):
            self._follow_rope_switch(sequence)
        self._make_way()
        chunks = self._schedule_decodes()
        num_rows = sum(chunk.num_outputs - 1 for chunk in chunks)
        self._add_prompts(
            chunks,
            self.limits.max_tokens - sum(map(len, chunks)),
            self.limits.max_logit_rows - num_rows,
        )
        return chunks

    def _schedule_decodes(self) -> list[Chunk]:
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        for sequence in decoding:
            while sequence.blocks and not self.memory.grow(sequence, len(sequence.token_ids)):
                self._preempt(self._least_entitled())
        decoding = [sequence for sequence in decoding if sequence.blocks]
        # Drafts take only what is spare: at most half of the step, and never another's blocks.
        spare = min((self.limits.max_tokens - len(decoding)) // 2, self.limits.max_logit_rows)
        chunks = []
        for sequence in decoding:
            del sequence.draft[spare:]
            if self.memory.states:  # A snapshot needs a step that ends with its block.
                del sequence.draft[-len(sequence.token_ids) % self.memory.block_size :]
            if not self.memory.grow(sequence, len(sequence.token_ids) + len(sequence.draft)):
                sequence.draft.clear()
            spare -= len(sequence.draft)
            start, length = sequence.num_computed, 1 + len(sequence.draft)
            chunks.append(Chunk(sequence, start, start + length, length))
        return chunks

    def _add_prompts(self, chunks: list[Chunk], num_tokens: int, num_rows: int) -> None:
        prefilling = [sequence for sequence in self.running if not sequence.is_decoding]
        may_admit = True
        for sequence in self._in_turn(prefilling + self.waiting):
            if num_tokens <= 0 or num_rows < 0:
                break
            if not sequence.blocks:
                if not may_admit or len(self.running) >= self.limits.max_num_seqs:
                    continue
                hit = self.memory.match(sequence)
                if self.memory.is_coming(sequence, hit, self.running):
                    continue
                # Nothing overtakes a prompt that waits for memory, or it might wait for ever.
                if not (may_admit := self._admit(sequence, hit)):
                    continue
            chunk = self._next_chunk(sequence, num_tokens, num_rows)
            if not self.memory.grow(sequence, chunk.end):
                # Sliding layers take their blocks chunk by chunk, and others have them for now.
                may_admit = False
                if chunks:
                    continue
                self._evict_for(chunk)
            chunks.append(chunk)
            num_tokens -= len(chunk)
            num_rows -= max(chunk.num_outputs - 1, 0)
            self._clock += len(chunk)

    def _evict_for(self, chunk: Chunk) -> None:
        """Preempt other prompts, newest first, when no sequence can advance as things are."""
        others = [sequence for sequence in self.running if sequence is not chunk.sequence]
        while not self.memory.grow(chunk.sequence, chunk.end):
            self._preempt(others.pop())

    def _next_chunk(self, sequence: Sequence, num_tokens: int, num_rows: int) -> Chunk:
        start, end = sequence.num_computed, len(sequence.token_ids)
        first_needed = sequence.first_needed
        if self.limits.splits_prompts:
            end = min(end, start + num_tokens, *(at for at in sequence.checkpoints if at > start))
        if sequence.hidden_states is None:
            end = min(end, first_needed + 1 + num_rows)
        if sequence.media and not self.limits.splits_media:
            end = max(end, sequence.num_prompt_tokens)
        for span in sequence.media.spans if sequence.media else ():
            if span.start < end < span.stop:
                end = span.start if span.start > start else span.stop
        return Chunk(sequence, start, end, max(end - first_needed, 0))

    def _admit(self, sequence: Sequence, hit: Hit) -> bool:
        if not self.memory.fits(sequence, hit):
            return False
        self.memory.admit(sequence, hit)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _in_turn(self, sequences: list[Sequence]) -> list[Sequence]:
        """A request's first sequence goes before any request's second, and so on."""
        shares = self._shares()
        ranks: dict[Sequence, tuple[int, int]] = {}
        for sequence in sorted(sequences, key=lambda each: each.deadline):
            is_waiting = sequence.group and not sequence.blocks
            ranks[sequence] = shares[sequence.group] if is_waiting else 0, sequence.deadline
            shares[sequence.group] += bool(is_waiting)
        return sorted(sequences, key=ranks.__getitem__)

    def _shares(self) -> Counter[int]:
        """How many sequences each group has running."""
        return Counter(sequence.group for sequence in self.running if sequence.group)

    def _least_entitled(self) -> Sequence:
        """The newest sequence of the request that has the most running."""
        shares = self._shares()
        return max(reversed(self.running), key=lambda each: shares[each.group] or 1)

    def _make_way(self) -> None:
        """Preempt for the next waiting sequence, if it finds no room and its request has less."""
        if not (self.waiting and self._shares()):
            return
        first = self._in_turn(self.waiting)[0]
        hit = self.memory.match(first)
        while len(self.running) >= self.limits.max_num_seqs or not self.memory.fits(first, hit):
            victim, shares = self._least_entitled(), self._shares()
            if shares[victim.group] <= shares[first.group] + 1:
                return
            self._preempt(victim)

    def _follow_rope_switch(self, sequence: Sequence) -> None:
        if (switch := self.limits.rope_switch) is None or sequence.is_long:
            return
        if len(sequence.token_ids) <= switch:
            del sequence.draft[switch - len(sequence.token_ids) :]
            return
        if sequence.blocks:
            self._preempt(sequence)
        sequence.is_long = True
        sequence.block_keys.clear()

    def _preempt(self, sequence: Sequence) -> None:
        """Free its blocks. It keeps its tokens and its deadline, and is computed again later."""
        self.remove(sequence)
        sequence.draft.clear()
        self.waiting.append(sequence)
        self.num_preemptions += 1
