# pyright: reportMissingImports=false
"""Translates a request's sampling settings into vLLM's `SamplingParams`."""

from typing import Any

import vllm.envs as envs
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from ...common.engine import GenerateRequest
from ...common.errors import Unsupported
from ..shared.generation_rules import RULES_KEY

# vLLM checks these only in the GPU worker, where one request over the limit kills the engine.
MAX_LOGIT_BIAS_TOKENS = 1024
MAX_STOP_TOKENS = 120  # The worker takes 128, and vLLM adds the checkpoint's own.


def check_limits(request: GenerateRequest, max_logprobs: int) -> None:
    sampling = request.sampling
    banned = sampling.banned_sequences
    limits = {
        "temperature": (sampling.temperature, 2),
        "the size of frequency_penalty": (abs(sampling.frequency_penalty), 2),
        "the size of presence_penalty": (abs(sampling.presence_penalty), 2),
        "top_logprobs": (max(sampling.logprobs or 0, sampling.prompt_logprobs or 0), max_logprobs),
        "the number of logit_bias entries": (len(sampling.logit_bias), MAX_LOGIT_BIAS_TOKENS),
        "the number of stop token ids": (len(sampling.stop_token_ids), MAX_STOP_TOKENS),
    }
    if banned:
        limits["the number of bad words"] = len(banned), envs.VLLM_MAX_NUM_BAD_WORDS
        limits["the number of tokens in bad words"] = (
            sum(map(len, banned)),
            envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS,
        )
    for what, (value, limit) in limits.items():
        if value > limit:
            raise Unsupported(f"on vLLM {what} can be at most {limit}, not {value:g}; lower it")
    if request.embeddings is not None:
        if sampling.prompt_logprobs is not None:
            raise Unsupported("input embeddings have no tokens to give prompt logprobs for")
        if sampling.repetition_penalty != 1:
            # It would penalise the ids that an earlier request left in the same batch slot.
            raise Unsupported("vLLM cannot apply repetition_penalty to input embeddings; unset it")


def sampling_params(
    request: GenerateRequest,
    max_tokens: int,
    stop_token_ids: list[int],
    rules: str | None = None,
    kv_transfer_params: dict[str, Any] | None = None,
) -> SamplingParams:
    """`rules` come from `encode_rules`."""
    sampling, constraint = request.sampling, None
    if request.grammar is not None:
        constraint = StructuredOutputsParams(grammar=request.grammar)
    is_scoring_tail = sampling.prompt_logprobs_start > 1 and not request.media
    extra = {RULES_KEY: rules, "kv_transfer_params": kv_transfer_params}
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min(sampling.min_tokens, max_tokens),
        temperature=sampling.temperature,
        top_k=sampling.top_k if sampling.top_p else 1,
        top_p=sampling.top_p or 1.0,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        logit_bias=sampling.logit_bias or None,
        # The public `bad_words` takes text, and tokenizes it in vLLM's own way.
        _bad_words_token_ids=[list(ids) for ids in sampling.banned_sequences] or None,
        # To vLLM -1 means no seed, and its workers keep seeds as int64.
        seed=None if sampling.seed is None else sampling.seed % 2**63,
        stop_token_ids=stop_token_ids,
        ignore_eos=True,
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        skip_reading_prefix_cache=False if is_scoring_tail else None,  # See scoring.py.
        structured_outputs=constraint,
        extra_args={key: value for key, value in extra.items() if value} or None,
        output_kind=RequestOutputKind.DELTA,
        detokenize=False,
        skip_clone=True,
    )
