"""The sampler for torch. It draws for all rows at once, each by its own settings.

Reading a result from a GPU waits for all of its work. So the sampler reads as late as it can, and
its own operations are queued while the model still runs.
"""

import math

import torch

from ....common.engine import Sampling, TokenLogprob
from ....common.errors import EnginebayError
from ...shared.tensors import upload
from ..batch.sequence import Sequence
from .rules import HUGE, NUM_CANDIDATES, adjust, all_banned, mix_seed, not_a_number, within


def sample(rows: list[torch.Tensor], sequences: list[Sequence]) -> list[int | EnginebayError]:
    scores = torch.stack(rows).float()
    peaks = scores.amax(dim=-1)
    for row, sequence in zip(scores, sequences, strict=True):
        adjust(row, sequence, lambda array: upload(torch.from_numpy(array), scores.device))
    best, tokens = scores.max(dim=-1)
    if drawn := [index for index, each in enumerate(sequences) if each.sampling.temperature > 0]:
        at = _indices(scores, drawn)
        tokens[at] = _draw(scores[at] - best[at, None], [sequences[index] for index in drawn])
    results = torch.stack([tokens, peaks.isfinite(), best.isfinite()], dim=1).tolist()
    return [
        token if is_sound and has_choice else all_banned() if is_sound else not_a_number()
        for token, is_sound, has_choice in results
    ]


def score(
    rows: torch.Tensor | list[torch.Tensor], token_ids: list[int], num_top: list[int]
) -> list[TokenLogprob]:
    logits = (torch.stack(rows) if isinstance(rows, list) else rows).float()
    logprobs = logits.log_softmax(dim=-1)
    chosen = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
    values, ids = logprobs.topk(min(max(num_top), logits.shape[1]))
    entries = zip(token_ids, chosen.tolist(), ids.tolist(), values.tolist(), num_top, strict=True)
    return [
        TokenLogprob(token, logprob, tuple(zip(top_ids[:count], top[:count], strict=True)))
        for token, (logprob,), top_ids, top, count in entries
    ]


def _draw(scores: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """Sample by the Gumbel-max trick, from scores whose maximum is 0.

    Each token id has its own noise, so the rounding that differs from batch to batch changes a
    seeded draw only in a near tie. Inverting a cumulative sum would change it far more often.
    """
    samplings = [sequence.sampling for sequence in sequences]
    scores /= _column(scores, [within(each.temperature, 1 / HUGE) for each in samplings])
    noise = torch.empty_like(scores)
    generators = [_generator(sequence, scores.device) for sequence in sequences]
    if None in generators:
        noise.uniform_()
    for index, generator in enumerate(generators):
        if generator:
            noise[index].uniform_(generator=generator)
    widths = _candidate_counts(scores, samplings)
    tokens = scores.new_empty(len(scores), dtype=torch.long)
    for width in set(widths):
        members = [index for index, each in enumerate(widths) if each == width]
        rows, group = _indices(scores, members), [samplings[index] for index in members]
        if width is None:
            tokens[rows] = _gumbel_max(_apply_min_p(scores[rows], group), noise[rows])
        else:
            values, ids = candidates(scores[rows], group, width)
            winners = _gumbel_max(values, noise[rows].gather(1, ids))
            tokens[rows] = ids.gather(1, winners[:, None])[:, 0]
    return tokens


def _candidate_counts(scores: torch.Tensor, samplings: list[Sampling]) -> list[int | None]:
    """How many of its best tokens each row must sort; None if it need not sort."""
    vocab_size = scores.shape[1]
    few = min(NUM_CANDIDATES, vocab_size)
    counts: list[int | None] = [
        each.top_k if 0 < each.top_k < vocab_size else vocab_size if each.typical_p < 1 else None
        for each in samplings
    ]
    by_mass = [
        index
        for index, each in enumerate(samplings)
        if each.top_p < 1 and not 0 < each.top_k < vocab_size
    ]
    if by_mass:
        probs = scores[_indices(scores, by_mass)].softmax(dim=-1)
        masses = probs.topk(few, sorted=False).values.sum(dim=-1)
        for index, mass in zip(by_mass, masses.tolist(), strict=True):
            counts[index] = few if mass > samplings[index].top_p else vocab_size
    return counts


def candidates(
    scores: torch.Tensor, samplings: list[Sampling], width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `width` best scores and their ids, with -inf for those that a filter removes."""
    values, ids = scores.topk(width)
    if any(each.top_p < 1 for each in samplings):
        total = values.logsumexp(dim=-1, keepdim=True)
        if uncut := [index for index, each in enumerate(samplings) if each.top_k != width]:
            rows = _indices(scores, uncut)
            total[rows] = scores[rows].logsumexp(dim=-1, keepdim=True)
        is_past = _is_past_mass((values - total).exp(), [each.top_p for each in samplings])
        values = values.masked_fill(is_past, -math.inf)
    values = _apply_min_p(values, samplings)
    if any(each.typical_p < 1 for each in samplings):
        logprobs = values.log_softmax(dim=-1)
        entropy = -(logprobs * logprobs.exp()).nansum(dim=-1, keepdim=True)
        order = (logprobs + entropy).abs().argsort(dim=-1, stable=True)
        masses = [each.typical_p for each in samplings]
        is_past = _is_past_mass(logprobs.gather(1, order).exp(), masses)
        values = values.masked_fill(is_past.scatter(1, order, is_past), -math.inf)
    return values, ids


def _is_past_mass(probs: torch.Tensor, masses: list[float]) -> torch.Tensor:
    """True for each token that comes after its row's mass was reached, and never for the first."""
    limits = _column(probs, [mass if mass < 1 else math.inf for mass in masses])
    is_past = (probs.cumsum(dim=-1) >= limits).roll(1, dims=-1)
    is_past[:, 0].fill_(False)
    return is_past


def _apply_min_p(scores: torch.Tensor, samplings: list[Sampling]) -> torch.Tensor:
    if not any(each.min_p for each in samplings):
        return scores
    floors = [math.log(min(each.min_p, 1)) if each.min_p > 0 else -math.inf for each in samplings]
    return scores.masked_fill(scores < _column(scores, floors), -math.inf)


def _gumbel_max(scores: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    return (scores - uniform.clamp_(min=1 / HUGE).log_().neg_().log_()).argmax(dim=-1)


def _generator(sequence: Sequence, device: torch.device) -> torch.Generator | None:
    seed = sequence.sampling.seed
    if seed is not None and sequence.generator is None:
        sequence.generator = torch.Generator(device).manual_seed(mix_seed(seed))
    return sequence.generator


def _column(like: torch.Tensor, values: list[float]) -> torch.Tensor:
    return upload(torch.tensor(values, dtype=like.dtype), like.device)[:, None]


def _indices(like: torch.Tensor, rows: list[int]) -> torch.Tensor:
    return upload(torch.tensor(rows), like.device)
