"""Proposes draft tokens, so that one step can yield several.

Draft tokens are verified against the model: the sampler draws each token as it would have anyway,
and the step goes on to the next position only while the draws agree with the draft. So speculation
changes neither the greedy text nor the sampled distribution.
"""

import math
from weakref import WeakKeyDictionary

from ..batch.sequence import Sequence

NGRAM_SIZES = (4, 3, 2)
MAX_FORCED_TOKENS = 32
FIRST_ACCEPTANCE = 0.4
MAX_ACCEPTANCE = 0.99
ACCEPTANCE_MEMORY = 0.75
"""The share of the acceptance rate that one more token leaves as it was."""
MIN_CHANCE = 0.45
MIN_CHANCE_PER_SEQUENCE = 0.07
"""A draft token costs more in a larger batch, whose step is no longer bound by memory."""


class PromptLookup:
    """Proposes what followed the latest tokens when they last appeared.

    It keeps the rate at which that prediction comes true, even while it proposes nothing. So text
    without repeats costs no drafts, and drafting resumes as soon as copying does.
    """

    def __init__(self, start: int) -> None:
        self.acceptance = FIRST_ACCEPTANCE
        self._start = self._num_indexed = start
        self._follower: dict[tuple[int, ...], int] = {}
        self._source: int | None = None

    def propose(self, token_ids: list[int], max_tokens: int, min_chance: float) -> list[int]:
        """As many tokens as each have at least `min_chance` of being accepted."""
        for token in token_ids[self._num_indexed :]:
            if self._source is None:
                break
            is_right = token_ids[self._source] == token
            self.acceptance += (1 - ACCEPTANCE_MEMORY) * (
                MAX_ACCEPTANCE * is_right - self.acceptance
            )
            self._source = self._source + 1 if is_right else None
        self._index(token_ids)
        self._source = self._source or self._search(token_ids)
        if self._source is None or self.acceptance < min_chance:
            return []
        width = min(int(math.log(min_chance, self.acceptance)), max_tokens)
        return token_ids[self._source : self._source + width]

    def _search(self, token_ids: list[int]) -> int | None:
        found = (self._follower.get(tuple(token_ids[-size:])) for size in NGRAM_SIZES)
        return next(filter(None, found), None)

    def _index(self, token_ids: list[int]) -> None:
        for size in NGRAM_SIZES:
            for end in range(max(self._num_indexed, self._start + size), len(token_ids)):
                self._follower[tuple(token_ids[end - size : end])] = end
        self._num_indexed = len(token_ids)


class Drafter:
    def __init__(self, max_lookup_tokens: int) -> None:
        self._max_lookup_tokens = max_lookup_tokens
        self._lookups = WeakKeyDictionary[Sequence, PromptLookup]()

    def propose(self, sequence: Sequence, batch_size: int) -> list[int]:
        """What the grammar forces or, failing that, a continuation from earlier text."""
        draft = sequence.grammar.forced_tokens[:MAX_FORCED_TOKENS] if sequence.grammar else []
        min_chance = MIN_CHANCE + MIN_CHANCE_PER_SEQUENCE * (batch_size - 1)
        if not draft and self._max_lookup_tokens and min_chance < 1:
            lookup = self._lookups.setdefault(sequence, PromptLookup(sequence.first_text_position))
            draft = lookup.propose(sequence.token_ids, self._max_lookup_tokens, min_chance)
        return draft[: sequence.max_tokens - sequence.num_output_tokens - 1]
