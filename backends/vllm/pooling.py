# pyright: reportMissingImports=false
"""Embedding, reranking and token classification, as vLLM's pooling tasks."""

from collections.abc import Collection
from typing import Any

import torch
from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids
from vllm.pooling_params import PoolingParams

from ...common.config.schema import Checkpoint, Pooling
from ...common.engine import Feature, PoolRequest
from ...common.errors import LoadError
from ..shared.pooling import pool_states

POOLING_TYPES = {"mean": "MEAN", "cls": "CLS", "last": "LAST"}
OUTPUTS = {
    "embed": {Feature.EMBED: "embed", Feature.EMBED_TOKENS: "token_embed"},
    "rerank": {Feature.RERANK: "classify"},
    "classify_tokens": {Feature.CLASSIFY_TOKENS: "token_classify"},
}


def pooler_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Left to itself, vLLM pools a plain BERT by its first token, where others take the mean."""
    pooling = checkpoint.pooling
    if checkpoint.task != "embed" or (pooling.mode == "max" and not pooling.has_other_modules):
        return {}
    if pooling.mode not in POOLING_TYPES:
        raise LoadError("vLLM lacks this model's kind of pooling; use the transformers engine")
    return {"seq_pooling_type": POOLING_TYPES[pooling.mode]}


def pooling_tasks(checkpoint: Checkpoint, supported: Collection[str]) -> dict[Feature, str]:
    """vLLM's task for each output that the loaded model can give."""
    tasks = dict(OUTPUTS.get(checkpoint.task, {}))
    if checkpoint.task == "embed" and checkpoint.pooling.mode == "max":
        tasks[Feature.EMBED] = "token_embed"
    if checkpoint.pooling.has_other_modules:
        tasks.pop(Feature.EMBED_TOKENS, None)  # vLLM would run the dense layer on each token.
    return {output: task for output, task in tasks.items() if task in supported}


def pooling_params(request: PoolRequest, task: str, pooling: Pooling) -> PoolingParams:
    # The activation is normalisation for an embedding, and softmax or sigmoid for logits.
    params = PoolingParams(task=task, use_activation=task == "embed" and pooling.normalize)
    if request.segment_ids and any(request.segment_ids):
        # Without these a cross-encoder still answers, wrongly. Their form varies by release.
        compressed = compress_token_type_ids(request.segment_ids)
        params.extra_kwargs = {"compressed_token_type_ids": compressed}
    return params


def read_pooled(data: torch.Tensor, output: Feature, pooling: Pooling) -> torch.Tensor:
    data = data.float()
    if output == Feature.EMBED and pooling.mode == "max":
        return pool_states(data, pooling)  # vLLM has no max pooling, so it sent every token.
    return data
