"""Translates sampling settings into SGLang's request fields, and its output chunks into steps.

This module does not import SGLang, so it can be tested without it.
"""

from itertools import repeat
from typing import Any

import msgspec

from ...common.engine import PromptInfo, Sampling, Step, TokenLogprob

MAX_ADDITIVE_PENALTY = 2.0  # SGLang's own limit.
MAX_TEMPERATURE = 1e20  # As good as uniform, and it leaves a banned token at no chance.
PENALTIES_KEY = "enginebay_sampling"


def sampling_params(sampling: Sampling, grammar: str | None) -> dict[str, Any]:
    """With "custom_params" in the result, the request needs the `Penalties` logit processor."""
    params: dict[str, Any] = {
        "max_new_tokens": sampling.max_tokens,
        "temperature": min(sampling.temperature, MAX_TEMPERATURE),
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "sampling_seed": sampling.seed,
        "logit_bias": {str(id): bias for id, bias in sampling.logit_bias.items()} or None,
        "stop_token_ids": set(sampling.stop_token_ids),
        # The llguidance back end takes Lark under this name.
        "ebnf": grammar,
    }
    if _needs_own_penalties(sampling):
        params["custom_params"] = {PENALTIES_KEY: msgspec.json.encode(sampling).decode()}
    else:
        params["frequency_penalty"] = sampling.frequency_penalty
        params["presence_penalty"] = sampling.presence_penalty
    return params


def logprob_fields(sampling: Sampling, num_prompt_tokens: int) -> dict[str, Any]:
    if sampling.logprobs is None and sampling.prompt_logprobs is None:
        return {}
    # SGLang leaves the position that it starts from unscored.
    start = min(sampling.prompt_logprobs_start, num_prompt_tokens) - 1
    return {
        "return_logprob": True,
        "top_logprobs_num": max(sampling.logprobs or 0, sampling.prompt_logprobs or 0),
        "logprob_start_len": -1 if sampling.prompt_logprobs is None else start,
    }


def read_step(chunk: dict[str, Any], sampling: Sampling, is_first: bool) -> Step:
    meta = chunk["meta_info"]
    logprobs = prompt = None
    if sampling.logprobs is not None:
        logprobs = _read_logprobs(meta, "output", sampling.logprobs)
    if is_first:
        scores = None
        if sampling.prompt_logprobs is not None:
            scores = _read_logprobs(meta, "input", sampling.prompt_logprobs)[1:]
        prompt = PromptInfo(meta["prompt_tokens"], meta["cached_tokens"], scores)
    finish = meta["finish_reason"]
    return Step(chunk["output_ids"], logprobs, prompt, finish and finish["type"])


def _read_logprobs(meta: dict[str, Any], side: str, num_top: int) -> list[TokenLogprob]:
    tops = meta[f"{side}_top_logprobs"] if num_top else repeat([])
    return [
        TokenLogprob(token_id, logprob, tuple((i, p) for p, i, _ in (top or [])[:num_top]))
        for (logprob, token_id, _), top in zip(meta[f"{side}_token_logprobs"], tops, strict=False)
    ]


def _needs_own_penalties(sampling: Sampling) -> bool:
    additive = max(abs(sampling.frequency_penalty), abs(sampling.presence_penalty))
    return (
        sampling.repetition_penalty != 1
        or additive > MAX_ADDITIVE_PENALTY
        or bool(sampling.min_tokens and sampling.stop_token_ids)
        or bool(sampling.banned_sequences)
    )
