"""Scores pairs of texts: by a cross-encoder, or by the cosine of their embeddings."""

from collections.abc import Sequence

import numpy as np

from ..engine import Feature, PromptInfo
from ..errors import InvalidRequest
from ..pipeline.model import Model
from .dispatch import admit, map_bounded
from .embedding import embed_all
from .rerank import rank


async def score_pairs(
    model: Model, queries: Sequence[str], documents: Sequence[str]
) -> tuple[list[float], int]:
    """A score for each document, and the number of tokens read.

    There is either one query for all documents, or one for each.
    """
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest(
            f"there are {len(queries)} queries for {len(documents)} documents; "
            "send one query, or one for each document"
        )
    if Feature.EMBED in model.info.features:
        return await _by_embeddings(model, queries, documents)
    model.config.limits.check("max_documents", len(documents), "documents")
    groups = [documents] if len(queries) == 1 else [[document] for document in documents]
    with admit(model, "rerank", Feature.RERANK) as record:
        jobs = list(zip(queries, groups, strict=True))
        rankings = await map_bounded(lambda job: rank(model, *job), jobs)
        record.prompt = PromptInfo(sum(ranking.num_tokens for ranking in rankings))
    scores = [
        result.score
        for ranking in rankings
        for result in sorted(ranking.results, key=lambda result: result.index)
    ]
    return scores, record.prompt.num_tokens


async def _by_embeddings(
    model: Model, queries: Sequence[str], documents: Sequence[str]
) -> tuple[list[float], int]:
    model.config.limits.check("max_embedding_inputs", len(documents), "documents")
    results = await embed_all(model, [*queries, *documents])
    vectors = np.stack([result.vectors.to_numpy() for result in results])
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    cosines = (vectors[: len(queries)] * vectors[len(queries) :]).sum(axis=1)
    return cosines.tolist(), sum(result.num_tokens for result in results)
