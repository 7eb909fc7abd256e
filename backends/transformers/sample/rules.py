"""What the two samplers share: the rules that change a row of logits."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from ....common.errors import EngineError, InvalidRequest
from ..batch.runner import Rows
from ..batch.sequence import Sequence

HUGE = 1e30
"""Settings and scores are held within this, so that float32 arithmetic on them gives no NaN."""
NUM_CANDIDATES = 512
"""Sorting a whole vocabulary takes milliseconds, and top-p seldom reaches past this many."""


def not_a_number() -> EngineError:
    return EngineError(
        "the model's output is not a number for this request; if dtype is float16, try bfloat16 "
        "or float32"
    )


def all_banned() -> InvalidRequest:
    return InvalidRequest(
        "no token may come next: logit_bias, banned words, min_tokens and the grammar together "
        "forbid them all; relax one of them"
    )


def adjust(row: Rows, sequence: Sequence, place: Callable[[Any], Rows]) -> None:
    """Apply bias, penalties, bans and the grammar to float32 logits, in place.

    `place` turns a numpy array into the kind of array that `row` is.
    """
    if (forced := sequence.forced_token) is not None:
        row[:] = -math.inf
        row[forced] = 0
        return
    if sequence.decoder_rules:
        sequence.decoder_rules.adjust(row, sequence, place)
    sampling = sequence.sampling
    if bias := sampling.logit_bias:
        values = [-math.inf if value < -HUGE else within(value) for value in bias.values()]
        row[place(np.fromiter(bias, np.int64))] += place(np.array(values, np.float32))
    if sampling.repetition_penalty != 1:
        window = sampling.repetition_window or len(sequence.token_ids)
        start = max(sequence.first_text_position, len(sequence.token_ids) - window)
        seen = place(np.fromiter(set(sequence.token_ids[start:]), np.int64))
        values, penalty = row[seen], within(sampling.repetition_penalty, 1 / HUGE)
        row[seen] = (values.clip(min=0) / penalty).clip(max=HUGE) + values.clip(max=0) * penalty
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = Counter(sequence.token_ids[sequence.num_prompt_tokens :])
        penalties = np.fromiter(counts.values(), np.float32) * within(sampling.frequency_penalty)
        seen = place(np.fromiter(counts, np.int64))
        row[seen] -= place(penalties + within(sampling.presence_penalty))
    if banned := _banned_tokens(sequence):
        row[place(np.array(banned))] = place(np.full(len(banned), -np.inf, np.float32))
    if sequence.grammar:
        row[place(sequence.grammar.forbidden(len(row)))] = -math.inf


def mix_seed(seed: int) -> int:
    """Some generators read only 32 bits of their seed, so all of the caller's are mixed in."""
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:7])


def within(value: float, low: float = -HUGE) -> float:
    return min(max(value, low), HUGE)


def _banned_tokens(sequence: Sequence) -> list[int]:
    sampling, num_output = sequence.sampling, sequence.num_output_tokens
    banned = list(sampling.stop_token_ids) if num_output < sampling.min_tokens else []
    for *head, last in filter(None, sampling.banned_sequences):
        if not head or (len(head) <= num_output and sequence.token_ids[-len(head) :] == head):
            banned.append(last)
    return banned
