"""Tokenizes a long text window by window, since a tokenizer needs 200 bytes for each character."""

from collections.abc import Callable, Iterator

from ..lanes import check_cancelled

Span = tuple[int, int]
Encode = Callable[[str], tuple[list[int], list[Span]]]
"""From a text to its ids, without special tokens, and each token's start and end."""

WINDOW_CHARS = 1 << 17
# A cut changes only the tokens near it. So a window's last tokens are dropped, and the next window
# begins with as many tokens of lead-in, the later half of which must come out as they did before.
MARGIN = 128


def encode_in_windows(encode: Encode, text: str) -> Iterator[tuple[list[int], list[Span]]]:
    """Yields the ids and spans of the whole text, in pieces."""
    start = done = 0  # Where the window begins, and where the tokens yielded so far end.
    lead_in: list[int] = []
    size = WINDOW_CHARS
    while True:
        check_cancelled()
        token_ids, spans = encode(text[start : start + size])
        first = sum(end <= done - start for _, end in spans) if done else 0
        if token_ids[max(first - len(lead_in), 0) : first] != lead_in and start:
            # In a run such as "aaaa", windows can be out of step. Then only the whole is right.
            start, size = 0, len(text)
            continue
        is_last = start + size >= len(text)
        stop = len(spans) if is_last else _cut_before(spans, len(spans) - MARGIN)
        if stop < first + MARGIN and not is_last:
            size *= 2  # The window has too few tokens.
            continue
        yield token_ids[first:stop], [(start + a, start + b) for a, b in spans[first:stop]]
        if is_last:
            return
        lead_in, done = token_ids[stop - MARGIN // 2 : stop], start + spans[stop - 1][1]
        if index := _cut_before(spans, stop - MARGIN):
            start += spans[index - 1][1]
        size = done - start + WINDOW_CHARS


def _cut_before(spans: list[Span], index: int) -> int:
    """The last token up to `index` that does not share a character with the one before it."""
    while index > 0 and spans[index][0] < spans[index - 1][1]:
        index -= 1
    return max(index, 0)
