"""Reads logprobs in the form that vLLM and TensorRT-LLM share: a dictionary for each position."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ...common.engine import TokenLogprob


class Logprob(Protocol):
    logprob: float


def read_logprobs(
    token_ids: Sequence[int], rows: Sequence[Mapping[int, Logprob]], num_top: int
) -> list[TokenLogprob]:
    """Each row holds the chosen token and the likeliest ones, in no promised order."""
    logprobs = []
    for token_id, row in zip(token_ids, rows, strict=True):
        entries = [(id, entry.logprob) for id, entry in row.items()] if num_top else []
        entries.sort(key=lambda entry: -entry[1])
        logprobs.append(TokenLogprob(token_id, row[token_id].logprob, tuple(entries[:num_top])))
    return logprobs
