# pyright: reportMissingImports=false
"""Runs in the scheduler's process, and pools as the checkpoint says.

SGLang fixes the pooling by architecture (the first token for BERT) and always normalises.
"""

from typing import Any

import torch
from sglang.srt.layers.pooler import CrossEncodingPooler, EmbeddingPoolerOutput, Pooler

from ...common.config.schema import Pooling
from ..shared.pooling import pool_states
from .patching import around

PER_TOKEN_PREFIX = "tokens-"
"""Starts the id of a request for every token's state: a pooler sees nothing else of a request."""


def pool_as(pooling: Pooling) -> None:
    @around(Pooler, "forward")
    def _(_original: Any, _pooler: Pooler, states: torch.Tensor, batch: Any) -> Any:
        requests = zip(batch.rids, _by_request(states.float(), batch), strict=True)
        return EmbeddingPoolerOutput(
            [
                rows if rid.startswith(PER_TOKEN_PREFIX) else pool_states(rows, pooling)
                for rid, rows in requests
            ]
        )


def classify_every_token() -> None:
    @around(CrossEncodingPooler, "forward")
    def _(_original: Any, pooler: CrossEncodingPooler, states: torch.Tensor, batch: Any) -> Any:
        return EmbeddingPoolerOutput(_by_request(pooler.classifier(states), batch))


def _by_request(rows: torch.Tensor, batch: Any) -> list[torch.Tensor]:
    lengths = list(batch.extend_seq_lens_cpu)
    # A view would be pickled with the whole batch's storage.
    return [part.clone() for part in rows[: sum(lengths)].split(lengths)]
