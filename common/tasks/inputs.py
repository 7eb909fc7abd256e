"""Fits text to an encoder: its special tokens, segment ids and greatest length. Blocking.

The tokenizer could do this itself, but only by changing settings that other threads share.
"""

from dataclasses import dataclass
from typing import Any, Self

from ..engine import Feature, PoolRequest
from ..errors import InvalidRequest
from ..pipeline.model import Model
from ..text.tokenizer import SLICE_CHARS

# A cut through a text changes only the tokens of the word that it hits.
TOKENS_NEAR_A_CUT = 128


@dataclass(frozen=True, slots=True)
class Frame:
    """Where a tokenizer puts its special tokens around one text, or around a pair."""

    token_ids: list[int]
    segment_ids: list[int] | None
    slots: list[slice]
    """The ranges of this sample's ids that the real texts replace."""

    @classmethod
    def probe(cls, hf: Any, num_texts: int) -> Self:
        sample = hf(*["a"] * num_texts, return_special_tokens_mask=True)
        plain = [i for i, is_special in enumerate(sample["special_tokens_mask"]) if not is_special]
        width = len(plain) // num_texts
        slots = [slice(start, start + width) for start in plain[::width]]
        return cls(sample["input_ids"], sample.get("token_type_ids"), slots)

    def room(self, max_length: int) -> int:
        """How many tokens of text fit."""
        num_special = len(self.token_ids) - sum(slot.stop - slot.start for slot in self.slots)
        if max_length - num_special < len(self.slots):
            raise InvalidRequest(f"no text fits a context of {max_length}; raise max_model_len")
        return max_length - num_special

    def fill(self, output: Feature, *texts: list[int]) -> PoolRequest:
        token_ids, segment_ids = list(self.token_ids), list(self.segment_ids or ())
        for slot, text in reversed(list(zip(self.slots, texts, strict=True))):
            token_ids[slot] = text
            segment_ids[slot] = segment_ids[slot][:1] * len(text)
        if not token_ids:
            raise InvalidRequest("the input is empty; send some text")
        return PoolRequest(
            output=output,
            token_ids=token_ids,
            segment_ids=segment_ids if any(segment_ids) else None,
        )


def max_length(model: Model) -> int:
    """The most tokens in one input, special tokens included."""
    declared = model.config.checkpoint.pooling.max_length or model.tokenizer.hf.model_max_length
    return int(min(declared, model.info.context_length))


def encode_to_cut(model: Model, text: str, room: int) -> list[int]:
    """Tokenize `text`. Of a huge text, only the part that can survive `cut` to `room` is read."""
    model.config.limits.check("max_text_chars", len(text), "characters")
    hf = model.tokenizer.hf
    if model.config.checkpoint.pooling.lower_case:
        text = text.lower()
    size = SLICE_CHARS
    while True:
        part = text[-size:] if hf.truncation_side == "left" else text[:size]
        token_ids = model.tokenizer.encode(part, add_special_tokens=False)
        if size >= len(text) or len(token_ids) > room + TOKENS_NEAR_A_CUT:
            return token_ids
        size *= 4


def cut(model: Model, token_ids: list[int], length: int) -> list[int]:
    if model.tokenizer.hf.truncation_side == "left":
        return token_ids[max(len(token_ids) - length, 0) :]
    return token_ids[:length]
