"""One spelling for each sampling behaviour, so that engines cannot disagree on the odd ones."""

from msgspec.structs import replace

from ..engine import Sampling

# Dividing by less overflows in half precision, and the choice is all but certain anyway.
GREEDY_BELOW = 1e-5
BAN = -1e4
"""A bias that leaves a token no chance, yet is finite in every dtype."""


def normalize(sampling: Sampling, *, vocab_size: int, drop_seed: bool) -> Sampling:
    """Takes valid values. A setting that cannot change the result is reset to neutral."""
    bias = {id: max(BAN, min(-BAN, value)) for id, value in sampling.logit_bias.items() if value}
    bias |= {sequence[0]: BAN for sequence in sampling.banned_sequences if len(sequence) == 1}
    sampling = replace(
        sampling,
        top_k=sampling.top_k if sampling.top_k < vocab_size else 0,
        typical_p=sampling.typical_p or 1.0,
        repetition_window=0 if sampling.repetition_penalty == 1 else sampling.repetition_window,
        logit_bias=bias,
        banned_sequences=tuple(ids for ids in sampling.banned_sequences if len(ids) > 1),
        seed=None if drop_seed or sampling.seed is None else sampling.seed % 2**63,
    )
    if sampling.temperature < GREEDY_BELOW or sampling.top_k == 1 or sampling.top_p == 0:
        return replace(
            sampling, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0, seed=None
        )
    return sampling


def for_sequence(sampling: Sampling, index: int) -> Sampling:
    """The sampling of one of a request's `n` sequences; they must not all draw alike."""
    if sampling.seed is None:
        return sampling
    return replace(sampling, seed=(sampling.seed + index) % 2**63)
