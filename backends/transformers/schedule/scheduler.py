"""Decides what each step computes. It touches no tensor."""

from dataclasses import dataclass
from operator import attrgetter

from .blocks import BlockPool
from .sequence import Chunk, Sequence


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLimits:
    max_num_seqs: int
    max_tokens: int
    max_logit_rows: int
    """Rows of logits, beyond one a sequence: each is as wide as the vocabulary."""
    splits_prompts: bool = True
    splits_media: bool = True


class Scheduler:
    """Every decoding sequence advances at each step, and prompts share the tokens left over.

    Prompts go by deadline: the count of prompt tokens computed before they arrived, plus their own.
    So a short prompt overtakes a long one, but only for as long as the long one would have taken.
    """

    def __init__(self, pool: BlockPool, limits: StepLimits) -> None:
        self.pool = pool
        self.limits = limits
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self._clock = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        num_cached = len(self.pool.match(sequence)) * self.pool.block_size
        sequence.deadline = self._clock + len(sequence.token_ids) - num_cached
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, *, forget: bool = False) -> None:
        """Drop the sequence, if it is still here. `forget` keeps its blocks out of the cache."""
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self.pool.release(sequence, forget=forget)
        sequence.model_kwargs = None

    def schedule(self) -> list[Chunk]:
        chunks = self._schedule_decodes()
        num_rows = sum(chunk.num_outputs - 1 for chunk in chunks)
        return chunks + self._schedule_prompts(
            self.limits.max_tokens - sum(map(len, chunks)), self.limits.max_logit_rows - num_rows
        )

    def _schedule_decodes(self) -> list[Chunk]:
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        for sequence in decoding:
            while sequence.blocks and not self.pool.grow(sequence, len(sequence.token_ids)):
                self._preempt(self.running[-1])
        decoding = [sequence for sequence in decoding if sequence.blocks]
        # Guesses take only what is spare: at most half of the step, and never another's blocks.
        spare = min((self.limits.max_tokens - len(decoding)) // 2, self.limits.max_logit_rows)
        chunks = []
        for sequence in decoding:
            del sequence.draft[spare:]
            if not self.pool.grow(sequence, len(sequence.token_ids) + len(sequence.draft)):
                sequence.draft.clear()
            spare -= len(sequence.draft)
            start, length = sequence.num_computed, 1 + len(sequence.draft)
            chunks.append(Chunk(sequence, start, start + length, length))
        return chunks

    def _schedule_prompts(self, num_tokens: int, num_rows: int) -> list[Chunk]:
        chunks = []
        prefilling = [sequence for sequence in self.running if not sequence.is_decoding]
        may_admit = True
        for sequence in sorted(prefilling + self.waiting, key=attrgetter("deadline")):
            if num_tokens <= 0 or num_rows < 0:
                break
            if not sequence.blocks:
                if not may_admit or len(self.running) >= self.limits.max_num_seqs:
                    continue
                cached = self.pool.match(sequence)
                if self.pool.is_coming(sequence, len(cached), self.running):
                    continue
                # Nothing overtakes a prompt that waits for memory, or it might wait for ever.
                if not (may_admit := self._admit(sequence, cached)):
                    continue
            chunk = self._next_chunk(sequence, num_tokens, num_rows)
            chunks.append(chunk)
            num_tokens -= len(chunk)
            num_rows -= max(chunk.num_outputs - 1, 0)
            self._clock += len(chunk)
        return chunks

    def _next_chunk(self, sequence: Sequence, num_tokens: int, num_rows: int) -> Chunk:
        start, end = sequence.num_computed, len(sequence.token_ids)
        first_needed = sequence.first_needed
        if self.limits.splits_prompts:
            end = min(end, start + num_tokens)
        if sequence.hidden_states is None:
            end = min(end, first_needed + 1 + num_rows)
        if sequence.media and not self.limits.splits_media:
            end = max(end, sequence.num_prompt_tokens)
        return Chunk(sequence, start, end, max(end - first_needed, 0))

    def _admit(self, sequence: Sequence, cached: list[int]) -> bool:
        if not self.pool.admit(sequence, cached):
            return False
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Free its blocks. It keeps its tokens and its deadline, and is computed again later."""
        self.remove(sequence)
        sequence.draft.clear()
        self.waiting.append(sequence)
        self.num_preemptions += 1
