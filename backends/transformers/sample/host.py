"""The sampler for the compiled step. It takes one row at a time, in numpy, and needs no torch."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.engine import Sampling, TokenLogprob
from ....common.errors import EnginebayError
from ..batch.sequence import Sequence
from .rules import HUGE, NUM_CANDIDATES, adjust, all_banned, mix_seed, not_a_number, within

Array = NDArray[Any]

RUN_LENGTH = 1024


@np.errstate(over="ignore")
def sample(rows: list[Array], sequences: list[Sequence]) -> list[int | EnginebayError]:
    return [_sample(row, sequence) for row, sequence in zip(rows, sequences, strict=True)]


@np.errstate(invalid="ignore")
def score(rows: Array, token_ids: list[int], num_top: list[int]) -> list[TokenLogprob]:
    scored: list[TokenLogprob] = []
    for row, token, count in zip(rows, token_ids, num_top, strict=True):
        logprobs = _log_softmax(row)
        ids = _best(logprobs, count)
        top = tuple(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
        scored.append(TokenLogprob(token, float(logprobs[token]), top))
    return scored


def _sample(logits: Array, sequence: Sequence) -> int | EnginebayError:
    if not math.isfinite(logits.max()):
        return not_a_number()
    adjust(scores := logits.copy(), sequence, np.asarray)
    best, sampling = int(scores.argmax()), sequence.sampling
    if not math.isfinite(scores[best]):
        return all_banned()
    if sampling.temperature == 0:
        return best
    scores -= scores[best]
    scores /= within(sampling.temperature, 1 / HUGE)
    ids = candidates(scores, sampling)
    if sequence.generator is None:
        seed = None if sampling.seed is None else mix_seed(sampling.seed)
        sequence.generator = np.random.default_rng(seed)
    index = _draw(np.exp(scores if ids is None else scores[ids]), sequence.generator)
    return index if ids is None else int(ids[index])


def _draw(weights: Array, generator: np.random.Generator) -> int:
    """Inverts the cumulative sum, which is reproducible since no logit depends on the batch.

    A cumulative sum cannot be vectorized, so a large draw first picks one run of the weights.
    """
    start = 0
    if len(weights) > RUN_LENGTH:
        runs = np.add.reduceat(weights, np.arange(0, len(weights), RUN_LENGTH))
        start = _draw(runs, generator) * RUN_LENGTH
    totals = weights[start : start + RUN_LENGTH].cumsum(dtype=np.float64)
    return start + int(totals.searchsorted(generator.random() * totals[-1], side="right"))


def candidates(scores: Array, sampling: Sampling) -> Array | None:
    """The ids that pass top-k, top-p, min-p and typical-p, or None for all. The best score is 0."""
    ids = _best(scores, sampling.top_k) if 0 < sampling.top_k < len(scores) else None
    if sampling.top_p < 1:
        mass = sampling.top_p * np.exp(scores if ids is None else scores[ids]).sum()
        if ids is None and np.exp(scores[ids := _best(scores, NUM_CANDIDATES)]).sum() <= mass:
            ids = _best(scores, len(scores))
        ids = _up_to_mass(ids, np.exp(scores[ids]), mass)
    if sampling.min_p > 0:
        floor = math.log(min(sampling.min_p, 1))
        ids = np.flatnonzero(scores >= floor) if ids is None else ids[scores[ids] >= floor]
    if sampling.typical_p < 1:
        ids = np.arange(len(scores)) if ids is None else ids
        ids = ids[np.isfinite(scores[ids])]
        logprobs = _log_softmax(scores[ids])
        entropy = -(logprobs * np.exp(logprobs)).sum()
        order = np.abs(logprobs + entropy).argsort(kind="stable")
        ids = _up_to_mass(ids[order], np.exp(logprobs[order]), sampling.typical_p)
    return ids


def _up_to_mass(ids: Array, probs: Array, mass: float) -> Array:
    """The first ids, up to the one that reaches `mass`."""
    return ids[: probs.cumsum(dtype=np.float64).searchsorted(mass) + 1]


def _best(scores: Array, count: int) -> Array:
    """The ids of the `count` highest scores, best first."""
    if not 0 < count < len(scores):
        return np.argsort(-scores) if count else np.arange(0)
    ids = np.argpartition(scores, -count)[-count:]
    return ids[np.argsort(-scores[ids])]


def _log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max()
    return shifted - np.log(np.exp(shifted).sum())
