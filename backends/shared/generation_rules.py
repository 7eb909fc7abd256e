"""Applies a checkpoint's generation rules to one row of logits, as `generate` does."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ...common.config.schema import GenerationRules
from ...common.engine import GenerateRequest, Sampling
from ...common.pipeline.sampling import BAN

RULES_KEY = "enginebay_rules"
MAX_GROWTH = 1e20
"""It keeps the end token's logit finite in float32."""


@dataclass(frozen=True, slots=True, kw_only=True)
class History:
    """What a row of logits follows."""

    prompt: Sequence[int]
    decoded: Sequence[int]
    """What the decoder has read: the prompt or a start token, and then the output."""
    num_output: int
    has_grammar: bool
    has_min_tokens: bool


class LogitRules:
    """A ban is a finite bias, so a grammar or a request that allows nothing else overrules it."""

    def __init__(self, rules: GenerationRules) -> None:
        self.rules = rules
        only_ends = {(end,) for end in rules.eos_token_id}  # `generate` never bans these.
        words = [*set(rules.bad_words_ids) - only_ends, *((id,) for id in rules.suppress_tokens)]
        self._biases: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        """By the tokens that come before."""
        for (*head, last), bias in (*rules.sequence_bias, *((word, BAN) for word in words)):
            self._biases[tuple(head)][last] = min(max(bias, BAN), -BAN)
        self._head_lengths = {len(head) for head in self._biases}

    def apply(self, row: Any, history: History, place: Callable[[NDArray[Any]], Any]) -> None:
        """Change float32 logits in place. `place` turns a numpy array into the row's own kind."""
        rules, decoded = self.rules, history.decoded

        def index(token_ids: Any) -> Any:
            ids = np.unique(np.asarray(token_ids, np.int64))
            return place(ids[ids < len(row)])

        for length in self._head_lengths:
            if length <= len(decoded) and (biases := self._biases.get(_tail(decoded, length))):
                ids = sorted(id for id in biases if id < len(row))
                row[index(ids)] += place(np.array([biases[id] for id in ids], np.float32))
        if (penalty := rules.encoder_repetition_penalty) != 1:
            values = row[seen := index(history.prompt)]
            row[seen] = values.clip(min=0) * penalty + values.clip(max=0) / penalty
        is_too_short = self._is_too_short(history)
        if rules.exponential_decay_length_penalty and not is_too_short:
            start, factor = rules.exponential_decay_length_penalty
            with np.errstate(over="ignore"):
                growth = min(np.float64(factor) ** max(history.num_output - start, 0), MAX_GROWTH)
            ends = index(rules.eos_token_id)
            row[ends] += abs(row[ends]).clip(max=-BAN) * float(growth - 1)
        banned = [*self._repeats(history), *(rules.eos_token_id if is_too_short else ())]
        is_forced = rules.forced_bos_token_id is not None and len(decoded) == history.num_output + 1
        if history.num_output == is_forced:
            banned += rules.begin_suppress_tokens
        if banned:
            row[index(banned)] += BAN

    def _is_too_short(self, history: History) -> bool:
        """A request's own minimum replaces the checkpoint's, and a grammar says where it ends."""
        return not (history.has_min_tokens or history.has_grammar) and (
            history.num_output < self.rules.min_new_tokens
            or len(history.decoded) < self.rules.min_length
        )

    def _repeats(self, history: History) -> list[int]:
        """Structured output has to repeat its keys and punctuation, so it is exempt."""
        if history.has_grammar:
            return []
        rules, decoded = self.rules, history.decoded
        return [
            *_completing_ngrams(decoded, decoded, rules.no_repeat_ngram_size),
            *_completing_ngrams(decoded, history.prompt, rules.encoder_no_repeat_ngram_size),
        ]


def encode_rules(rules: GenerationRules, request: GenerateRequest) -> str:
    """What `apply_encoded` needs, for an engine that samples in another process."""
    has_grammar, has_min_tokens = request.grammar is not None, request.sampling.min_tokens > 0
    return msgspec.json.encode((rules, has_grammar, has_min_tokens)).decode()


def apply_encoded(encoded: str, prompt: Sequence[int], output: Sequence[int], row: Any) -> None:
    """Change a decoder's row of logits, a torch tensor, in place."""
    import torch

    rules, has_grammar, has_min_tokens = _decode(encoded)
    history = History(
        prompt=prompt,
        decoded=[*prompt, *output],
        num_output=len(output),
        has_grammar=has_grammar,
        has_min_tokens=has_min_tokens,
    )
    rules.apply(row, history, lambda array: torch.from_numpy(array).to(row.device))


def with_suppressed(sampling: Sampling, rules: GenerationRules, vocab_size: int) -> Sampling:
    """`suppress_tokens` as a bias, which an engine can apply without any hook."""
    bans = {id: BAN for id in rules.suppress_tokens if id < vocab_size}
    return msgspec.structs.replace(sampling, logit_bias=sampling.logit_bias | bans)


@functools.lru_cache
def _decode(encoded: str) -> tuple[LogitRules, bool, bool]:
    fields = msgspec.json.decode(encoded, type=tuple[GenerationRules, bool, bool])
    return LogitRules(fields[0]), *fields[1:]


def _completing_ngrams(decoded: Sequence[int], source: Sequence[int], size: int) -> list[int]:
    """The tokens with which `decoded` would end in one of the n-grams of `source`."""
    if not 0 < size <= min(len(source), len(decoded) + 1):
        return []
    ngrams = sliding_window_view(np.asarray(source), size)
    return ngrams[(ngrams[:, :-1] == _tail(decoded, size - 1)).all(axis=1), -1].tolist()


def _tail(token_ids: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(token_ids[len(token_ids) - count :])
