"""Embeds a text or a list of token ids, as one vector or as a vector for each token."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..engine import Feature, PoolRequest, PromptInfo
from ..engine.tensor import Tensor
from ..errors import InvalidRequest
from ..pipeline.model import Model
from .dispatch import admit, map_bounded, pool
from .inputs import Frame, cut, encode_to_cut, max_length, wrap

log = logging.getLogger(__name__)

# Handing such a text to a thread would take about as long as tokenizing it.
SHORT_TEXT_CHARS = 1024


@dataclass(frozen=True, slots=True)
class Embedding:
    vectors: Tensor
    """float32: [dim], or [tokens, dim]."""
    num_tokens: int


async def embed(model: Model, input: str | list[int], *, per_token: bool = False) -> Embedding:
    """Embed one input. Text gets special tokens and is truncated; ids are used as they are."""
    (embedding,) = await embed_all(model, [input], per_token=per_token)
    return embedding


async def embed_all(
    model: Model,
    inputs: Sequence[str | list[int]],
    *,
    per_token: bool = False,
    dimensions: int | None = None,
) -> list[Embedding]:
    """A batch is one request, however many inputs it has.

    `dimensions` keeps the start of each vector, which suits models trained for it (Matryoshka).
    """
    output = Feature.EMBED_TOKENS if per_token else Feature.EMBED
    model.validator.require(Feature.EMBED)  # Its refusal says what kind of model to load.
    with admit(model, "embed", output) as record:
        results = await map_bounded(lambda input: _embed(model, input, output, dimensions), inputs)
        record.prompt = PromptInfo(sum(result.num_tokens for result in results))
    return results


async def _embed(
    model: Model, input: str | list[int], output: Feature, dimensions: int | None
) -> Embedding:
    if not isinstance(input, str):
        request = _from_ids(model, input, output)
    elif len(input) <= SHORT_TEXT_CHARS:
        request = _from_text(model, input, output)
    else:
        request = await asyncio.to_thread(_from_text, model, input, output)
    vectors = await pool(model, request)
    if output == Feature.EMBED and (dim := model.config.checkpoint.pooling.truncate_dim):
        vectors = Tensor.from_numpy(vectors.to_numpy()[:dim])
    if dimensions is not None:
        vectors = _shorten(model, vectors, dimensions)
    return Embedding(vectors, len(request.token_ids))


def _shorten(model: Model, vectors: Tensor, dimensions: int) -> Tensor:
    size = vectors.shape[-1]
    if dimensions > size:
        raise InvalidRequest(f"dimensions must be from 1 to the model's {size}, not {dimensions}")
    kept = vectors.to_numpy()[..., :dimensions]
    if dimensions < size and model.config.checkpoint.pooling.normalize:
        kept = kept / max(math.hypot(*kept.flat), 1e-12)
    return Tensor.from_numpy(kept)


def _from_text(model: Model, text: str, output: Feature) -> PoolRequest:
    limit = max_length(model)
    if wrapper := model.codec.wrapper:
        request, was_cut = wrap(model, wrapper, output, text)
    else:
        frame = Frame.probe(model.tokenizer, 1)
        room = frame.room(limit)
        token_ids = encode_to_cut(model, model.config.checkpoint.pooling.prompt + text, room)
        request, was_cut = frame.fill(output, cut(model, token_ids, room)), len(token_ids) > room
    if was_cut:
        log.warning("cut a text of %d characters to the model's %d tokens", len(text), limit)
    return request


def _from_ids(model: Model, token_ids: list[int], output: Feature) -> PoolRequest:
    limit = max_length(model)
    if not 0 < len(token_ids) <= limit:
        raise InvalidRequest(
            f"the input has {len(token_ids)} tokens; send from 1 to {limit}, "
            "or send text, which is cut to fit"
        )
    model.validator.check_token_ids(token_ids, "the input")
    return PoolRequest(output=output, token_ids=token_ids)
