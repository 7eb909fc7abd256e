"""Embeddings and reranking. It imports numpy, so the routes import it on first use."""

import asyncio
import base64
import functools
from typing import Any

from ...common.errors import Unsupported
from ...common.pipeline.model import Model
from ...common.tasks.dispatch import map_bounded
from ...common.tasks.embedding import Embedding, embed
from ...common.tasks.rerank import rerank
from .bodies import EmbeddingsBody, RerankBody
from .requests import choose_adapter, split_inputs
from .responses import Json


async def answer_embeddings(model: Model, body: EmbeddingsBody) -> Json:
    _check_no_adapter(model, body.model)
    inputs = await asyncio.to_thread(split_inputs, body.input, "input")
    model.config.limits.check("max_embedding_inputs", len(inputs), "inputs")
    results = await map_bounded(functools.partial(embed, model), inputs)
    if body.dimensions not in (None, size := results[0].vectors.shape[-1]):
        raise Unsupported(f"dimensions is not supported, but for the model's own {size}")
    return await asyncio.to_thread(_write_embeddings, results, body, model)


async def answer_rerank(model: Model, body: RerankBody) -> Json:
    _check_no_adapter(model, body.model)
    texts = [entry if isinstance(entry, str) else entry.text for entry in body.documents]
    ranking = await rerank(model, body.query, texts, body.top_n)
    results = [
        {"index": result.index, "relevance_score": result.score}
        | ({"document": {"text": texts[result.index]}} if body.return_documents else {})
        for result in ranking.results
    ]
    name = body.model or model.config.name
    return Json({"model": name, "results": results, "usage": _usage(ranking.num_tokens)})


def _check_no_adapter(model: Model, name: str) -> None:
    if choose_adapter(name, model.config) is not None:
        raise Unsupported(f"only generation can pick an adapter; set model to {model.config.name}")


def _write_embeddings(results: list[Embedding], body: EmbeddingsBody, model: Model) -> Json:
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(result.vectors.data).decode()
            if body.encoding_format == "base64"
            else result.vectors.to_numpy().tolist(),
        }
        for index, result in enumerate(results)
    ]
    usage = _usage(sum(result.num_tokens for result in results))
    name = body.model or model.config.name
    return Json({"object": "list", "model": name, "data": data, "usage": usage})


def _usage(num_tokens: int) -> dict[str, Any]:
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
