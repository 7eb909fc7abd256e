"""Finds labelled spans in a text of any length, as transformers' `simple` aggregation does."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..engine import Feature, PromptInfo
from ..errors import InvalidRequest, Unsupported
from ..pipeline.model import Model
from ..text.windows import encode_in_windows
from .dispatch import admit, map_bounded, pool
from .inputs import Frame, max_length

OUTSIDE = "O"


@dataclass(frozen=True, slots=True)
class Entity:
    group: str
    start: int
    end: int
    """The entity's range in the text, in UTF-8 bytes, with the end excluded."""
    score: float
    text: str


@dataclass(frozen=True, slots=True)
class LabeledWindow:
    """The likeliest label of each token from `start` on, with its probability."""

    start: int
    labels: np.ndarray
    scores: np.ndarray


async def find_entities(model: Model, text: str, threshold: float = 0.0) -> list[Entity]:
    """The entities that score `threshold` or more, in the text's order."""
    with admit(model, "classify_tokens", Feature.CLASSIFY_TOKENS) as record:
        if math.isnan(threshold):
            raise InvalidRequest("threshold must be a number from 0 to 1, not NaN")
        model.config.limits.check("max_text_chars", len(text), "characters")
        frame, token_ids, spans = await asyncio.to_thread(_tokenize, model, text)
        room, first = frame.room(max_length(model)), frame.slots[0].start

        async def tag(start: int) -> LabeledWindow:
            window = token_ids[start : start + room].tolist()
            request = frame.fill(Feature.CLASSIFY_TOKENS, window)
            logits = (await pool(model, request)).to_numpy()[first : first + len(window)]
            record.prompt = PromptInfo(record.prompt.num_tokens + len(request.token_ids))
            best = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
            return LabeledWindow(start, logits.argmax(axis=1), best)

        windows = await map_bounded(tag, window_starts(len(token_ids), room))
        names: dict[str, str] = model.config.checkpoint.hf_config.get("id2label") or {}
        labels = {int(id): name for id, name in names.items()}
        entities = await asyncio.to_thread(read_entities, text, spans, windows, labels)
    return [entity for entity in entities if entity.score >= threshold]


def window_starts(num_tokens: int, room: int) -> range:
    """Each window shares a quarter of its tokens with the next."""
    overlap = room // 4
    return range(0, max(num_tokens - overlap, min(num_tokens, 1)), room - overlap)


def read_entities(
    text: str, spans: np.ndarray, windows: Sequence[LabeledWindow], names: dict[int, str]
) -> list[Entity]:
    """`spans` holds each token's start and end in characters."""
    labels, scores = _stitch(windows, len(spans))
    tags = [names.get(label) or f"LABEL_{label}" for label in labels.tolist()]
    data = np.frombuffer(text.encode(), np.uint8)
    byte_offsets = np.append(np.flatnonzero((data & 0xC0) != 0x80), len(data))
    entities: list[Entity] = []
    for first, stop in _runs(tags):
        if (group := tags[first].split("-", 1)[-1]) != OUTSIDE:
            start, end = spans[first, 0], spans[stop - 1, 1]
            score = float(scores[first:stop].mean())
            start_byte, end_byte = byte_offsets[[start, end]].tolist()
            entities.append(Entity(group, start_byte, end_byte, score, text[start:end]))
    return entities


def _tokenize(model: Model, text: str) -> tuple[Frame, np.ndarray, np.ndarray]:
    if not model.tokenizer.gives_spans:
        raise Unsupported("this model's tokenizer gives no offsets; add a tokenizer.json to it")
    token_ids, spans = [np.empty(0, int)], [np.empty((0, 2), int)]
    for piece, offsets in encode_in_windows(model.tokenizer.encode_with_spans, text):
        token_ids.append(np.array(piece, int))
        spans.append(np.array(offsets, int).reshape(-1, 2))
    return Frame.probe(model.tokenizer, 1), np.concatenate(token_ids), np.concatenate(spans)


def _stitch(windows: Sequence[LabeledWindow], num_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """One label and score for each token.

    Two windows meet at a token on which they agree, so that the join splits no entity, and as near
    as may be to the middle of their overlap, where both have context on each side.
    """
    labels, scores = np.empty(num_tokens, int), np.empty(num_tokens, np.float32)
    end = 0
    for window in windows:
        earlier = labels[window.start : end]
        later = window.labels[: len(earlier)]
        off_centre = abs(np.arange(len(earlier)) - len(earlier) // 2)
        join = np.lexsort((off_centre, earlier != later))[0] if len(earlier) else 0
        end = window.start + len(window.labels)
        labels[window.start + join : end] = window.labels[join:]
        scores[window.start + join : end] = window.scores[join:]
    return labels, scores


def _runs(tags: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Group tokens into entities. One ends where the type changes or a B- label begins the next."""
    first, kind = 0, None
    for index, tag in enumerate(tags):
        previous, kind = kind, tag[2:] if tag.startswith(("B-", "I-")) else tag
        if index and (kind != previous or tag.startswith("B-")):
            yield first, index
            first = index
    if tags:
        yield first, len(tags)
