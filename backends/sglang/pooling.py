# pyright: reportMissingImports=false
"""Runs in the scheduler's process, and pools as the checkpoint says.

SGLang fixes the pooling by architecture (the first token for BERT) and always normalises.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.pooler import CrossEncodingPooler, EmbeddingPoolerOutput, Pooler

from ...common.config.schema import Pooling
from .patching import around

PER_TOKEN_PREFIX = "tokens-"
"""Starts the id of a request for every token's state: a pooler sees nothing else of a request."""

REDUCERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "mean": lambda states: states.mean(dim=0),
    "max": lambda states: states.amax(dim=0),
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}


def pool_as(pooling: Pooling) -> None:
    def pool(states: torch.Tensor) -> torch.Tensor:
        vector = REDUCERS[pooling.mode](states)
        return torch.nn.functional.normalize(vector, dim=-1) if pooling.normalize else vector

    @around(Pooler, "forward")
    def _(_original: Any, _pooler: Pooler, states: torch.Tensor, batch: Any) -> Any:
        requests = zip(batch.rids, _by_request(states.float(), batch), strict=True)
        return EmbeddingPoolerOutput(
            [rows if rid.startswith(PER_TOKEN_PREFIX) else pool(rows) for rid, rows in requests]
        )


def classify_every_token() -> None:
    @around(CrossEncodingPooler, "forward")
    def _(_original: Any, pooler: CrossEncodingPooler, states: torch.Tensor, batch: Any) -> Any:
        return EmbeddingPoolerOutput(_by_request(pooler.classifier(states), batch))


def _by_request(rows: torch.Tensor, batch: Any) -> list[torch.Tensor]:
    lengths = list(batch.extend_seq_lens_cpu)
    # A view would be pickled with the whole batch's storage.
    return [part.clone() for part in rows[: sum(lengths)].split(lengths)]
