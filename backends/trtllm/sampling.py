# pyright: reportMissingImports=false
"""Translates a request into TensorRT-LLM's parameters, which depend on the loaded sampler."""

import random

import torch
from tensorrt_llm.llmapi import DisaggregatedParams, GuidedDecodingParams, SamplingParams

from ...common.engine import GenerateRequest, Sampling
from ...common.engine.disaggregation import Phase
from ...common.errors import InvalidRequest, Unsupported
from .arguments import FULL_SAMPLER

MAX_TOP_K = 1024
NO_END_TOKEN = -1
WHOLE_PROMPT = 2**30


def check_limits(sampling: Sampling, vocab_size: int, *, is_full_sampler: bool) -> None:
    """Refuse the settings that TensorRT-LLM would accept and then silently ignore."""
    if sampling.min_tokens and len(sampling.stop_token_ids) > 1:
        raise Unsupported(
            "TensorRT-LLM can hold back one stop token for min_tokens, and this request has "
            f"{len(sampling.stop_token_ids)}; unset min_tokens"
        )
    penalties = {
        "repetition_penalty": sampling.repetition_penalty != 1,
        "frequency_penalty": sampling.frequency_penalty != 0,
        "presence_penalty": sampling.presence_penalty != 0,
    }
    if is_full_sampler:
        if sampling.temperature and MAX_TOP_K < sampling.top_k < vocab_size:
            raise Unsupported(f"on TensorRT-LLM top_k can be at most {MAX_TOP_K}; lower it")
        # It reports the chosen token alone, and after these have changed the distribution.
        is_altered = sampling.temperature not in (0, 1) or bool(sampling.logit_bias)
        needs_other = {
            "top_logprobs": bool(sampling.logprobs),
            "logprobs with a temperature, a penalty or logit_bias": sampling.logprobs is not None
            and (is_altered or any(penalties.values())),
        }
    else:
        needs_other = penalties | {"a seed (see drop_seeds)": sampling.seed is not None}
    if what := next(filter(needs_other.get, needs_other), None):
        other = "TorchSampler" if is_full_sampler else FULL_SAMPLER
        raise Unsupported(f"on TensorRT-LLM {what} needs the engine argument sampler_type: {other}")


def sampling_params(
    request: GenerateRequest, max_tokens: int, stop_token_ids: list[int], vocab_size: int
) -> SamplingParams:
    sampling = request.sampling
    is_greedy = sampling.temperature == 0 or sampling.top_p == 0
    # The end token is left out of the output, so stop tokens go as stop words, except that
    # min_tokens holds back only the end token. `ignore_eos` would drop the stop words too.
    has_end_token = sampling.min_tokens > 0 and bool(stop_token_ids)
    params = SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min(sampling.min_tokens, max_tokens) if has_end_token else None,
        end_id=stop_token_ids[0] if has_end_token else NO_END_TOKEN,
        pad_id=0,
        stop_token_ids=stop_token_ids,
        include_stop_str_in_output=True,
        # All three are always given, since leaving them unset means greedy.
        temperature=1.0 if is_greedy else sampling.temperature,
        top_k=1 if is_greedy else sampling.top_k if sampling.top_k < vocab_size else 0,
        top_p=1.0 if is_greedy else sampling.top_p,
        min_p=sampling.min_p,
        # Every request without a seed would get the seed 0, and so the same text.
        seed=random.getrandbits(63) if sampling.seed is None else sampling.seed % 2**64,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        # Keeps the prompt out of those two. The true length waits on images, and is the cap.
        prompt_ignore_length=WHOLE_PROMPT,
        embedding_bias=_dense_bias(sampling.logit_bias, vocab_size),
        logprobs=None if sampling.logprobs is None else max(sampling.logprobs, 1),  # 0 is off.
        # Its own prompt logprobs hold the likeliest tokens only, not the prompt's.
        return_context_logits=sampling.prompt_logprobs is not None,
        guided_decoding=GuidedDecodingParams(grammar=request.grammar) if request.grammar else None,
        detokenize=False,
        add_special_tokens=False,
    )
    if sampling.banned_sequences:
        # The public `bad` takes text. Its ids are read only if it is set.
        params.bad = []
        params._bad_word_ids = [list(ids) for ids in sampling.banned_sequences]
    return params


def disaggregated_params(part: Phase, *, can_transfer: bool) -> DisaggregatedParams:
    if part.request_type != "context_and_generation" and not can_transfer:
        raise Unsupported(f"a {part.request_type} request needs cache_transceiver_config")
    if part.request_type != "generation_only":
        return DisaggregatedParams(request_type=part.request_type)
    if not (part.context_request_id.isdecimal() and part.first_token_ids and part.opaque_state):
        raise InvalidRequest(
            "a generation_only request needs the prefill's request id (a number), its first "
            "tokens and its opaque state"
        )
    return DisaggregatedParams(
        request_type=part.request_type,
        ctx_request_id=int(part.context_request_id),
        first_gen_tokens=list(part.first_token_ids),
        opaque_state=part.opaque_state,
    )


def _dense_bias(logit_bias: dict[int, float], vocab_size: int) -> torch.Tensor | None:
    if not logit_bias:
        return None
    bias = torch.zeros(vocab_size, dtype=torch.float32)
    bias[list(logit_bias)] = torch.tensor(list(logit_bias.values()), dtype=torch.float32)
    return bias
