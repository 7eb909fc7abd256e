"""Orders documents by a cross-encoder's score for each (query, document) pair."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ..engine import Feature, PoolRequest, PromptInfo
from ..errors import InvalidRequest, Unsupported
from ..pipeline.model import Model
from .dispatch import admit, map_bounded, pool
from .inputs import Frame, cut, encode_to_cut, max_length, wrap

log = logging.getLogger(__name__)

ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))),
    "Tanh": math.tanh,
    "ReLU": lambda x: max(x, 0.0),
}


@dataclass(frozen=True, slots=True)
class Ranked:
    index: int
    score: float


@dataclass(frozen=True, slots=True)
class Ranking:
    results: list[Ranked]
    """Best first; equal scores keep their order."""
    num_tokens: int
    """The tokens of all pairs, including those that `top_n` left out."""


async def rerank(model: Model, query: str, documents: Sequence[str], top_n: int = 0) -> Ranking:
    """With `top_n` at 0, every document is returned."""
    with admit(model, "rerank", Feature.RERANK) as record:
        ranking = await rank(model, query, documents, top_n)
        record.prompt = PromptInfo(ranking.num_tokens)
    return ranking


async def rank(model: Model, query: str, documents: Sequence[str], top_n: int = 0) -> Ranking:
    """The work of `rerank`, for a request that has been admitted."""
    if top_n < 0:
        raise InvalidRequest(f"top_n must be at least 1, or 0 for all documents, not {top_n}")
    model.config.limits.check("max_documents", len(documents), "documents")
    activate = _activation(model)
    longest = max(map(len, documents), default=0)
    model.config.limits.check("max_text_chars", longest, "characters in a document")
    if wrapper := model.codec.wrapper:
        encode = partial(wrap, model, wrapper, Feature.RERANK, query)
    else:
        encode = (await asyncio.to_thread(_Pairs, model, query)).encode

    async def judge(document: str) -> tuple[float, int, bool]:
        request, was_cut = await asyncio.to_thread(encode, document)
        logits = (await pool(model, request)).to_numpy()
        if logits.size != 1:
            raise Unsupported(
                f"{model.config.name} is a classifier with {logits.size} labels, and "
                "reranking needs one score; load a cross-encoder with one label"
            )
        return activate(logits.item()), len(request.token_ids), was_cut

    judged = await map_bounded(judge, documents)
    if num_cut := sum(was_cut for _, _, was_cut in judged):
        log.warning("cut %d of %d pairs to %d tokens", num_cut, len(judged), max_length(model))
    order = sorted(range(len(judged)), key=lambda index: -judged[index][0])
    results = [Ranked(index, judged[index][0]) for index in order[: top_n or None]]
    return Ranking(results, sum(length for _, length, _ in judged))


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens of each text to keep. The longer is cut first, and gets any odd token."""
    if first > second:
        second, first = share_room(second, first, room)
        return first, second
    first = min(first, room // 2)
    return first, min(second, room - first)


class _Pairs:
    """Tokenizes the query once for all its documents."""

    def __init__(self, model: Model, query: str) -> None:
        self._model = model
        self._frame = Frame.probe(model.tokenizer, 2)
        self._room = self._frame.room(max_length(model))
        prompt = model.config.checkpoint.pooling.prompt
        self._query = encode_to_cut(model, prompt + query, self._room)

    def encode(self, document: str) -> tuple[PoolRequest, bool]:
        """Return the pair's request, and whether a text was truncated."""
        model, query = self._model, self._query
        token_ids = encode_to_cut(model, document, self._room)
        first, second = share_room(len(query), len(token_ids), self._room)
        texts = cut(model, query, first), cut(model, token_ids, second)
        return self._frame.fill(Feature.RERANK, *texts), len(query) + len(token_ids) > self._room


def _activation(model: Model) -> Callable[[float], float]:
    path = model.config.checkpoint.pooling.activation or "Sigmoid"
    if (activation := ACTIVATIONS.get(path.rpartition(".")[2])) is None:
        raise Unsupported(
            f"{model.config.name} names the activation {path}; "
            f"change its configuration to one of {', '.join(ACTIVATIONS)}"
        )
    return activation
