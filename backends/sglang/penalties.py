"""The penalties that SGLang lacks or defines otherwise, for a whole batch at once.

SGLang's repetition penalty skips the prompt, and follows the additive penalties. Its
`min_new_tokens` masks with -inf, which leaves no token at all once a grammar is complete.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...common.engine import Sampling

MAX_LOGIT = 1e30
"""Beyond it, a low temperature overflows float32."""


class Row(NamedTuple):
    """What one row of logits follows."""

    sampling: Sampling
    prompt: np.ndarray
    output: np.ndarray


def apply_penalties(logits: torch.Tensor, rows: Sequence[Row]) -> None:
    """Change [rows, vocabulary] logits in place. A masked token stays at -inf, and no other gets
    there, so every row can still be sampled."""
    scales = [_scales(row) for row in rows]
    if (found := _gather(logits, scales)) is not None:
        index, old, scale = found
        logits[index] = _bounded(torch.where(old > 0, old / scale, old * scale), old)
    for terms in (_additive_terms, _bans):
        if (found := _gather(logits, [terms(row) for row in rows])) is not None:
            index, old, term = found
            logits[index] = _bounded(old + term, old)


Edits = tuple[np.ndarray, np.ndarray | float]
"""Token ids, and a value for each or for all."""

NO_EDITS: Edits = np.empty(0, np.int64), 0.0


def _scales(row: Row) -> Edits:
    sampling = row.sampling
    if sampling.repetition_penalty == 1:
        return NO_EDITS
    seen = np.concatenate([row.prompt, row.output])[-sampling.repetition_window :]
    return seen, min(max(sampling.repetition_penalty, 1 / MAX_LOGIT), MAX_LOGIT)


def _additive_terms(row: Row) -> Edits:
    frequency, presence = row.sampling.frequency_penalty, row.sampling.presence_penalty
    if not (frequency or presence):
        return NO_EDITS
    ids, counts = np.unique(row.output, return_counts=True)
    return ids, np.clip(-frequency * counts - presence, -MAX_LOGIT, MAX_LOGIT)


def _bans(row: Row) -> Edits:
    sampling, output = row.sampling, row.output
    ids = list(sampling.stop_token_ids) if len(output) < sampling.min_tokens else []
    for *start, last in sampling.banned_sequences:
        if not start or output[-len(start) :].tolist() == start:
            ids.append(last)
    return np.array(ids, np.int64), -math.inf


def _gather(
    logits: torch.Tensor, edits: Sequence[Edits]
) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor, torch.Tensor] | None:
    """The index of all rows' edits, the logits there, and the edits' values."""
    lengths = [len(ids) for ids, _ in edits]
    if not any(lengths):
        return None
    rows = np.repeat(np.arange(len(edits)), lengths)
    ids = np.concatenate([ids for ids, _ in edits])
    values = np.concatenate([np.full(len(ids), value, np.float32) for ids, value in edits])
    keep = ids < logits.shape[1]  # Media stands in the prompt as ids beyond the vocabulary.
    rows, ids, values = (
        torch.from_numpy(array[keep]).to(logits.device, non_blocking=True)
        for array in (rows, ids, values)
    )
    return (rows, ids), logits[rows, ids].float(), values


def _bounded(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return torch.where(old.isneginf(), old, new.clamp(-MAX_LOGIT, MAX_LOGIT))
