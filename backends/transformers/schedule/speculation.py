"""Guesses a sequence's next tokens, so that one step can yield several.

A guess is only ever checked: the sampler draws each token as it would have anyway, and the step
goes on to the next position while the draws agree. So guesses change neither text nor distribution.
"""

from .sequence import Sequence

NGRAM_SIZES = (4, 3, 2)
MAX_FORCED_TOKENS = 32


class PromptLookup:
    """Proposes what followed the latest tokens when they last appeared."""

    def __init__(self, start: int, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._start = self._num_indexed = start
        self._follower: dict[tuple[int, ...], int] = {}
        self._source: int | None = None
        self._width = 0

    def propose(self, token_ids: list[int]) -> list[int]:
        """Short guesses at first, since wrong ones cost time, and longer while the copy lasts."""
        new = token_ids[self._num_indexed :]
        source = self._source
        if source is not None and token_ids[source : source + len(new)] == new:
            source, width = source + len(new), 2 * self._width
            self._index(token_ids)
        else:
            self._index(token_ids)
            source, width = self._search(token_ids)
        self._source, self._width = source, min(width, self._max_tokens)
        return [] if source is None else token_ids[source : source + self._width]

    def _search(self, token_ids: list[int]) -> tuple[int | None, int]:
        for size in NGRAM_SIZES:
            if source := self._follower.get(tuple(token_ids[-size:])):
                return source, size
        return None, 0

    def _index(self, token_ids: list[int]) -> None:
        for size in NGRAM_SIZES:
            for end in range(max(self._num_indexed, self._start + size), len(token_ids)):
                self._follower[tuple(token_ids[end - size : end])] = end
        self._num_indexed = len(token_ids)


def guess(sequence: Sequence, num_lookup_tokens: int) -> list[int]:
    """What the grammar forces or, failing that, up to `num_lookup_tokens` from earlier text."""
    draft = sequence.grammar.forced_tokens[:MAX_FORCED_TOKENS] if sequence.grammar else []
    if not draft and num_lookup_tokens:
        if sequence.lookup is None:
            sequence.lookup = PromptLookup(sequence.first_text_position, num_lookup_tokens)
        draft = sequence.lookup.propose(sequence.token_ids)
    return draft[: sequence.max_tokens - sequence.num_output_tokens - 1]
