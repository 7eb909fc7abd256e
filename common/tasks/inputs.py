"""Fits text to an encoder: its special tokens, segment ids and greatest length. Blocking.

The tokenizer could do this itself, but only by changing settings that other threads share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from ..chat.wrapping import Wrapper
from ..engine import Feature, PoolRequest
from ..errors import InvalidRequest
from ..pipeline.model import Model
from ..text.tokenizer import SLICE_CHARS, Tokenizer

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
    def probe(cls, tokenizer: Tokenizer, num_texts: int) -> Self:
        token_ids, segment_ids, mask = tokenizer.encode_together(*["a"] * num_texts)
        plain = [index for index, is_special in enumerate(mask) if not is_special]
        width = len(plain) // num_texts
        slots = [slice(start, start + width) for start in plain[::width]]
        return cls(token_ids, segment_ids, slots)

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
    declared = model.config.checkpoint.pooling.max_length or model.tokenizer.info.max_length
    return min(declared, model.info.context_length)


def encode_to_cut(model: Model, text: str, room: int) -> list[int]:
    """Tokenize `text`. Of a huge text, only the part that can survive `cut` to `room` is read."""
    if model.config.checkpoint.pooling.lower_case:
        text = text.lower()
    encode = partial(model.tokenizer.encode, add_special_tokens=False)
    return _encode_enough(model, encode, [text], room)


def wrap(model: Model, wrapper: Wrapper, output: Feature, *texts: str) -> tuple[PoolRequest, bool]:
    """The request for texts inside the chat template, and whether they were cut."""
    limit, ending = max_length(model), wrapper.ending
    if limit <= len(ending):
        raise InvalidRequest(f"no text fits a context of {limit}; raise max_model_len")
    token_ids = _encode_enough(model, wrapper.encode, texts, limit)
    if was_cut := len(token_ids) > limit:
        token_ids = cut(model, token_ids, limit)[: limit - len(ending)] + ending
    return PoolRequest(output=output, token_ids=token_ids), was_cut


def cut(model: Model, token_ids: list[int], length: int) -> list[int]:
    if _cuts_start(model):
        return token_ids[max(len(token_ids) - length, 0) :]
    return token_ids[:length]


def _encode_enough(
    model: Model, encode: Callable[..., list[int]], texts: Sequence[str], room: int
) -> list[int]:
    longest = max(map(len, texts))
    model.config.limits.check("max_text_chars", longest, "characters")
    size = SLICE_CHARS
    while True:
        token_ids = encode(*(t[-size:] if _cuts_start(model) else t[:size] for t in texts))
        if size >= longest or len(token_ids) > room + TOKENS_NEAR_A_CUT:
            return token_ids
        size *= 4


def _cuts_start(model: Model) -> bool:
    side = model.config.checkpoint.pooling.truncation_side or model.tokenizer.info.truncation_side
    return side == "left"
