"""The one rule for fitting a request into the context, shared by the core and the engines."""

from ..errors import PromptTooLong


def clamp_max_tokens(max_tokens: int | None, num_prompt_tokens: int, context_length: int) -> int:
    """How many tokens may follow the prompt. A prompt that leaves room for none is refused."""
    room = context_length - num_prompt_tokens
    if room < 1:
        raise prompt_too_long(str(num_prompt_tokens), context_length)
    return room if max_tokens is None else min(max_tokens, room)


def prompt_too_long(num_tokens: str, context_length: int) -> PromptTooLong:
    return PromptTooLong(
        f"the prompt has {num_tokens} tokens, and the model's context holds {context_length} "
        "including the output; shorten the prompt, or raise max_model_len"
    )
