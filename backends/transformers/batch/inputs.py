"""What media add to a step's inputs, in a form that any runner can take."""

from bisect import bisect_left

import numpy as np

from .media import Encoding, MediaItem
from .sequence import Chunk


def unencoded_media(chunk: Chunk) -> list[MediaItem]:
    """The items that this chunk or a later one needs. Those in a cached prefix are not needed."""
    items = chunk.sequence.media.items if chunk.sequence.media else ()
    return [
        item
        for item in items
        if item.encoded is None and item.positions and item.positions[-1] >= chunk.start
    ]


def media_rows(chunks: list[Chunk]) -> tuple[list[int], Encoding] | None:
    """The rows that hold media when the chunks lie end to end, and their encodings."""
    rows: list[int] = []
    parts: list[Encoding] = []
    first_row = 0
    for chunk in chunks:
        for item in chunk.sequence.media.items if chunk.sequence.media else ():
            start, end = (bisect_left(item.positions, at) for at in (chunk.start, chunk.end))
            if start < end:
                assert item.encoded is not None
                rows += (first_row + at - chunk.start for at in item.positions[start:end])
                parts.append(item.encoded[:, start:end])
        first_row += len(chunk)
    return (rows, np.concatenate(parts, axis=1)) if rows else None


def rope_positions(chunk: Chunk) -> list[list[int]]:
    """Each token's position on each of M-RoPE's axes, or nothing if it is the token's index."""
    known = chunk.sequence.media.rope_positions if chunk.sequence.media else []
    if not known:
        return []
    later = range(max(chunk.start, len(known)), chunk.end)
    continued = [[last + at + 1 - len(known) for last in known[-1]] for at in later]
    return known[chunk.start : chunk.end] + continued
