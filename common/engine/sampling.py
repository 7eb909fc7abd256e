"""How the next token is chosen."""

from msgspec import Struct


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Every default is neutral.

    The order is bias, penalties, grammar, temperature, top-k, top-p, min-p, typical-p.
    """

    max_tokens: int | None = None
    """None runs to the end of the context. The engine clamps either to what the prompt leaves."""
    min_tokens: int = 0
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    """Multiplicative, over the prompt and the output."""
    repetition_window: int = 0
    """How many of the latest tokens the repetition penalty sees; 0 is all."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    """Additive, like the frequency penalty, and over the output alone."""
    logit_bias: dict[int, float] = {}
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    """All the ids that end the request. An engine adds no end-of-sequence id of its own."""
    logprobs: int | None = None
    """How many alternatives to report; 0 reports the chosen token alone."""
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 1
    """The first prompt position to score. What lies before it may come from the prefix cache."""
