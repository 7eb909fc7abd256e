# pyright: reportMissingImports=false
"""Embedding, reranking and token classification, as vLLM's pooling tasks."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids
from vllm.pooling_params import PoolingParams

from ...common.config.schema import Checkpoint, ModelConfig, Pooling
from ...common.engine import Feature, PoolRequest
from ...common.errors import LoadError
from ..shared.edited_checkpoint import folder_of_links
from ..shared.pooling import REDUCERS, normalized

POOLING_TYPES = {"mean": "MEAN", "cls": "CLS", "last": "LAST"}
OUTPUTS = {
    "embed": {Feature.EMBED: "embed", Feature.EMBED_TOKENS: "token_embed"},
    "rerank": {Feature.RERANK: "classify"},
    "classify_tokens": {Feature.CLASSIFY_TOKENS: "token_classify"},
}


def bare_checkpoint(config: ModelConfig) -> str:
    """The checkpoint's folder without sentence-transformers' files, which vLLM reads in part."""
    path = Path(config.checkpoint.path)
    names = {file.name for file in (*path.glob("modules.json"), *path.glob("sentence_*.json"))}
    if not names:
        return str(path)
    links = {file.name: file for file in path.iterdir() if file.name not in names}
    return str(folder_of_links(config, links))


def pooler_config(config: ModelConfig) -> dict[str, Any]:
    """Left to itself, vLLM pools a plain BERT by its first token, where others take the mean."""
    checkpoint, pooling = config.checkpoint, config.checkpoint.pooling
    applied = {"Dense"} if checkpoint.task == "embed" else set()
    if lacking := sorted(set(pooling.other_modules) - applied):
        raise LoadError(f"vLLM lacks this model's module {lacking[0]}; use the transformers engine")
    if pooling.answers and "hf_overrides" not in config.engine_args:
        raise LoadError(
            "this model ranks by the logits of its next token, which vLLM does only with "
            "classifier_from_token in hf_overrides; set that, or use the transformers engine"
        )
    if pooling.mode == "other":
        raise LoadError("vLLM lacks this model's kind of pooling; use the transformers engine")
    if checkpoint.task != "embed" or pooling.mode == "max":
        return {}
    return {"seq_pooling_type": POOLING_TYPES[pooling.mode]}


def pooling_tasks(checkpoint: Checkpoint, supported: Collection[str]) -> dict[Feature, str]:
    """vLLM's task for each output that the loaded model can give."""
    tasks = dict(OUTPUTS.get(checkpoint.task, {}))
    if checkpoint.task == "embed" and checkpoint.pooling.mode == "max":
        tasks[Feature.EMBED] = "token_embed"
    return {output: task for output, task in tasks.items() if task in supported}


def pooling_params(request: PoolRequest, task: str) -> PoolingParams:
    # The activation is normalisation for an embedding, and softmax or sigmoid for logits.
    params = PoolingParams(task=task, use_activation=False)
    if request.segment_ids and any(request.segment_ids):
        # Without these a cross-encoder still answers, wrongly. Their form varies by release.
        compressed = compress_token_type_ids(request.segment_ids)
        params.extra_kwargs = {"compressed_token_type_ids": compressed}
    return params


def finish_embedding(data: torch.Tensor, pooling: Pooling, dense: torch.nn.Module) -> torch.Tensor:
    if pooling.mode == "max":
        data = REDUCERS["max"](data)  # vLLM has no max pooling, so it sent every token.
    vector = dense(data)
    return normalized(vector) if pooling.normalize else vector
