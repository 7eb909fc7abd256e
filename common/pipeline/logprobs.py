"""Log-probabilities in the JSON form that OpenAI's chat API and LocalAI share."""

from typing import TYPE_CHECKING, Any

import msgspec

from ..engine import TokenLogprob
from .request import Output

if TYPE_CHECKING:  # A server imports this module at its start, and tokenizers only at a load.
    from ..text.tokenizer import Tokenizer

FLOOR = -9999.0
"""Stands for minus infinity and NaN, which JSON cannot hold."""


def finite(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR


def spoken_logprobs(output: Output) -> list[TokenLogprob]:
    """The output's entries without that of a stop token, which is no part of the text."""
    logprobs = output.logprobs or []
    return logprobs[:-1] if isinstance(output.matched_stop, int) else logprobs


def encode_logprobs(entries: list[TokenLogprob], tokenizer: "Tokenizer") -> list[msgspec.Raw]:
    """Each as JSON at once, which takes a sixth of the memory that its dictionaries do."""
    return [msgspec.Raw(msgspec.json.encode(describe_logprob(e, tokenizer))) for e in entries]


def describe_logprob(entry: TokenLogprob, tokenizer: "Tokenizer") -> dict[str, Any]:
    alternatives = [_describe_token(id, logprob, tokenizer) for id, logprob in entry.top]
    return _describe_token(entry.token_id, entry.logprob, tokenizer) | {
        "top_logprobs": alternatives
    }


def describe_prompt_logprobs(
    entries: list[TokenLogprob], tokenizer: "Tokenizer"
) -> list[dict[int, Any] | None]:
    """vLLM's form: None for the first token, then for each position its candidates by id.

    The prompt's own token comes first. Its rank is None unless it is among the likeliest.
    """

    def describe(token_id: int, logprob: float, rank: int | None) -> dict[str, Any]:
        text = tokenizer.token_text(token_id)
        return {"logprob": finite(logprob), "rank": rank, "decoded_token": text}

    positions: list[dict[int, Any] | None] = [None]
    for entry in entries:
        top = {id: describe(id, logprob, rank) for rank, (id, logprob) in enumerate(entry.top, 1)}
        positions.append({entry.token_id: describe(entry.token_id, entry.logprob, None)} | top)
    return positions


def _describe_token(token_id: int, logprob: float, tokenizer: "Tokenizer") -> dict[str, Any]:
    return {
        "id": token_id,
        "token": tokenizer.token_text(token_id),
        "bytes": list(tokenizer.token_bytes(token_id)),
        "logprob": finite(logprob),
    }
