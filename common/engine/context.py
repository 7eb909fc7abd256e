"""The one rule for fitting a request into the context, shared by the core and the engines."""

from ..errors import PromptTooLong
from .features import EngineInfo


def output_limit(max_tokens: int | None, num_prompt_tokens: int, info: EngineInfo) -> int:
    """`clamp_max_tokens` for any model. An encoder and a decoder each have a limit of their own."""
    if info.max_output_tokens is None:
        return clamp_max_tokens(max_tokens, num_prompt_tokens, info.context_length)
    if num_prompt_tokens > info.context_length:
        raise prompt_too_long(str(num_prompt_tokens), info.context_length, for_encoder=True)
    return min(max_tokens or info.max_output_tokens, info.max_output_tokens)


def clamp_max_tokens(max_tokens: int | None, num_prompt_tokens: int, context_length: int) -> int:
    """How many tokens may follow the prompt. A prompt that leaves room for none is refused."""
    room = context_length - num_prompt_tokens
    if room < 1:
        raise prompt_too_long(str(num_prompt_tokens), context_length)
    return room if max_tokens is None else min(max_tokens, room)


def prompt_too_long(
    num_tokens: str, context_length: int, *, for_encoder: bool = False
) -> PromptTooLong:
    limit = (
        f"encoder reads {context_length}"
        if for_encoder
        else f"context holds {context_length} including the output"
    )
    return PromptTooLong(
        f"the prompt has {num_tokens} tokens, and the model's {limit}; shorten the prompt, or "
        "raise max_model_len"
    )
