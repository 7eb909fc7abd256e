"""Log-probabilities in the JSON form that OpenAI's chat API and LocalAI share."""

from typing import Any

from ..engine import TokenLogprob
from ..pipeline.request import Output
from .tokenizer import Tokenizer

FLOOR = -9999.0
"""Stands for minus infinity and NaN, which JSON cannot hold."""


def spoken_logprobs(output: Output) -> list[TokenLogprob]:
    """The output's entries without that of a stop token, which is no part of the text."""
    logprobs = output.logprobs or []
    return logprobs[:-1] if isinstance(output.matched_stop, int) else logprobs


def describe_logprob(entry: TokenLogprob, tokenizer: Tokenizer) -> dict[str, Any]:
    alternatives = [_describe_token(id, logprob, tokenizer) for id, logprob in entry.top]
    return _describe_token(entry.token_id, entry.logprob, tokenizer) | {
        "top_logprobs": alternatives
    }


def _describe_token(token_id: int, logprob: float, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "id": token_id,
        "token": tokenizer.token_text(token_id),
        "bytes": list(tokenizer.token_bytes(token_id)),
        "logprob": logprob if logprob > FLOOR else FLOOR,
    }
