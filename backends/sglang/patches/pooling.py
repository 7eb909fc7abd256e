# pyright: reportMissingImports=false
"""Embeddings are pooled as the checkpoint says, and a classifier can label every token.

SGLang fixes the pooling by architecture (the first token for BERT) and always normalises.
"""

from typing import Any

import torch
from sglang.srt.layers.pooler import CrossEncodingPooler, EmbeddingPoolerOutput, Pooler

from ....common.config.schema import Pooling
from ...shared.pooling import pool_states
from .hooks import around

PER_TOKEN_PREFIX = "tokens-"
"""Starts the id of a request for every token's state: a pooler sees nothing else of a request."""


def pool_as(pooling: Pooling) -> None:
    @around(Pooler, "forward")
    def _(_: Any, self: Pooler, hidden_states: torch.Tensor, forward_batch: Any) -> Any:
        states = _by_request(hidden_states.float(), forward_batch)
        requests = zip(forward_batch.rids, states, strict=True)
        return EmbeddingPoolerOutput(
            [
                rows if rid.startswith(PER_TOKEN_PREFIX) else pool_states(rows, pooling)
                for rid, rows in requests
            ]
        )


def classify_every_token() -> None:
    @around(CrossEncodingPooler, "forward")
    def _(
        _: Any, self: CrossEncodingPooler, hidden_states: torch.Tensor, forward_batch: Any
    ) -> Any:
        return EmbeddingPoolerOutput(_by_request(self.classifier(hidden_states), forward_batch))


def _by_request(rows: torch.Tensor, batch: Any) -> list[torch.Tensor]:
    lengths = list(batch.extend_seq_lens_cpu)
    # A view would be pickled with the whole batch's storage.
    return [part.clone() for part in rows[: sum(lengths)].split(lengths)]
