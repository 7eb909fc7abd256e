"""Reads steps from TensorRT-LLM's result object, which accumulates the whole output."""

from collections.abc import Collection
from typing import Any

import torch

from ...common.engine import FinishReason, PromptInfo, Sampling, Step, TokenLogprob
from ...common.errors import EngineError
from ..shared.logprobs import read_logprobs

# A prefill-only request ends "not_finished", having made its one token.
FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "not_finished": "length",
}


def read_step(
    result: Any, num_sent: int, sampling: Sampling, stop_token_ids: Collection[int]
) -> Step:
    """The step after the first `num_sent` tokens. The result's `_diff` fields can repeat tokens."""
    output = result.outputs[0]
    reason = None
    if result.finished:
        # Later releases end a failed request this way, where 1.2 raises.
        error = getattr(result, "error", None)
        if error or output.finish_reason not in FINISH_REASONS:
            raise EngineError(
                f"TensorRT-LLM gave up on the request: {error or output.finish_reason}"
            )
        reason = FINISH_REASONS[output.finish_reason]
    token_ids = output.token_ids[num_sent:]
    if reason and token_ids and token_ids[-1] in stop_token_ids:
        reason = "stop"  # It checks the length first.
    logprobs = None
    if sampling.logprobs is not None:
        rows = output.logprobs[num_sent : num_sent + len(token_ids)]
        logprobs = read_logprobs(token_ids, rows, sampling.logprobs)
    is_first = num_sent == 0 and bool(token_ids or reason)
    return Step(token_ids, logprobs, _read_prompt(result, sampling) if is_first else None, reason)


def _read_prompt(result: Any, sampling: Sampling) -> PromptInfo:
    token_ids, logprobs = result.prompt_token_ids, None
    if sampling.prompt_logprobs is not None:
        scored = token_ids[sampling.prompt_logprobs_start :]
        logprobs = _score(scored, result.context_logits, sampling.prompt_logprobs)
    return PromptInfo(len(token_ids), result.cached_tokens, logprobs)


def _score(token_ids: list[int], logits: torch.Tensor, num_top: int) -> list[TokenLogprob]:
    """The logprobs of a prompt's last tokens. The final row of `logits` predicts the output."""
    rows = logits.reshape(-1, logits.shape[-1])[-len(token_ids) - 1 : -1].float().log_softmax(-1)
    best = rows.topk(num_top)
    return [
        TokenLogprob(id, row[id].item(), tuple(zip(ids.tolist(), values.tolist(), strict=True)))
        for id, row, ids, values in zip(token_ids, rows, best.indices, best.values, strict=True)
    ]
