"""Embeddings, reranking and scores of text pairs.

The tasks are imported on first use. They bring in transformers, which takes seconds, and the
listener must be open before any model is.
"""

import asyncio
import base64
import secrets
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, json

from ...common.errors import InvalidRequest, Unsupported
from .shared.body import Body, split_inputs
from .shared.models import choose_adapter
from .shared.wire import Json

if TYPE_CHECKING:
    from ...common.pipeline.model import Model
    from ...common.tasks.embedding import Embedding

Texts = str | list[str] | None


class EmbeddingsBody(Body, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class Document(Struct):
    text: str


class RerankBody(Body, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = True


class ScoreBody(Body, kw_only=True):
    """vLLM has had several names for each of the two sides."""

    queries: Texts = None
    text_1: Texts = None
    data_1: Texts = None
    documents: Texts = None
    items: Texts = None
    text_2: Texts = None
    data_2: Texts = None


async def embeddings(model: "Model", body: EmbeddingsBody) -> Json:
    from ...common.tasks.embedding import embed_all

    head = _write_head(model, body, "embd")
    inputs = await asyncio.to_thread(split_inputs, body.input, "input")
    model.config.limits.check("max_embedding_inputs", len(inputs), "inputs")
    results = await embed_all(model, inputs, dimensions=body.dimensions)

    def write() -> Json:
        data = [_write_embedding(i, result, body) for i, result in enumerate(results)]
        usage = _usage(sum(result.num_tokens for result in results))
        return Json(head | {"object": "list", "data": data, "usage": usage})

    return await asyncio.to_thread(write)


async def rerank(model: "Model", body: RerankBody) -> Json:
    from ...common.tasks.rerank import rerank as rank

    head = _write_head(model, body, "rerank")
    texts = [entry if isinstance(entry, str) else entry.text for entry in body.documents]
    ranking = await rank(model, body.query, texts, body.top_n)
    results = [
        {"index": result.index, "relevance_score": result.score}
        | ({"document": {"text": texts[result.index]}} if body.return_documents else {})
        for result in ranking.results
    ]
    return Json(head | {"results": results, "usage": _usage(ranking.num_tokens)})


async def score(model: "Model", body: ScoreBody) -> Json:
    from ...common.tasks.similarity import score_pairs

    head = _write_head(model, body, "score")
    queries = _only_side(body, "queries", "text_1", "data_1")
    documents = _only_side(body, "documents", "items", "text_2", "data_2")
    scores, num_tokens = await score_pairs(model, queries, documents)
    data = [{"index": i, "object": "score", "score": value} for i, value in enumerate(scores)]
    return Json(head | {"object": "list", "data": data, "usage": _usage(num_tokens)})


def _only_side(body: ScoreBody, *names: str) -> list[str]:
    given = [texts for name in names if (texts := getattr(body, name)) is not None]
    if len(given) != 1 or given[0] == []:
        raise InvalidRequest(f"send a text or a list of texts in one of {', '.join(names)}")
    return given if isinstance(given[0], str) else given[0]


def _write_head(model: "Model", body: Body, id_prefix: str) -> dict[str, Any]:
    name = model.config.name
    if choose_adapter(body.model, model.config) is not None:
        raise Unsupported(f"only generation can pick an adapter; set model to {name}")
    id = f"{id_prefix}-{secrets.token_hex(8)}"
    return {"id": id, "created": int(time.time()), "model": body.model or name}


def _write_embedding(index: int, result: "Embedding", body: EmbeddingsBody) -> dict[str, Any]:
    if body.encoding_format == "base64":
        vector = base64.b64encode(result.vectors.data).decode()
    else:
        # Encoded at once: a batch of Python floats would take several times the memory.
        vector = Raw(json.encode(result.vectors.to_numpy().tolist()))
    return {"object": "embedding", "index": index, "embedding": vector}


def _usage(num_tokens: int) -> dict[str, Any]:
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
