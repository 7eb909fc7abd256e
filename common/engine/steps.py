"""What an engine yields while it generates."""

from typing import Any, Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]


class TokenLogprob(Struct, frozen=True, array_like=True, gc=False):
    """The model's own log-probabilities, before bias, penalties, grammar and temperature."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids with their log-probabilities, best first."""


class PromptInfo(Struct, frozen=True, array_like=True, gc=False):
    num_tokens: int
    """The prompt's length after media placeholders were expanded."""
    num_cached_tokens: int = 0
    logprobs: list[TokenLogprob] | None = None
    """One for each position from `prompt_logprobs_start` on."""


class Step(Struct, frozen=True, array_like=True, gc=False):
    """The new tokens of a request. A step without tokens shows that the engine is still alive."""

    token_ids: list[int]
    """If a stop token ended the request, it is included as the last of these ids."""
    logprobs: list[TokenLogprob] | None = None
    prompt: PromptInfo | None = None
    """Set once, no later than the first token."""
    finish_reason: FinishReason | None = None
    kv_transfer_params: dict[str, Any] | None = None
    """On a prefill's last step, where its decode can fetch the cache."""
