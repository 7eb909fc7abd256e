"""What the core needs to know of a tokenizer, besides how it encodes and decodes."""

import sys
from typing import Any, Self

from msgspec import Struct


class TokenizerInfo(Struct, frozen=True, kw_only=True):
    vocab_size: int
    longest_token: int
    added_tokens: dict[str, int]
    control_tokens: frozenset[str]
    special_tokens: dict[str, Any]
    """By the names that chat templates use, such as `bos_token`."""
    bos_id: int | None
    eos_id: int | None
    other_end_ids: tuple[int, ...] = ()
    framing_ids: frozenset[int]
    chat_template: str | dict[str, str] | None
    has_response_template: bool
    max_length: int = sys.maxsize
    truncation_side: str = "right"
    has_segment_ids: bool = False
    """Whether the model is told which text of a pair each token belongs to."""

    @classmethod
    def of(cls, hf: Any) -> Self:
        vocabulary: dict[str, int] = hf.get_vocab()
        added: dict[int, Any] = hf.added_tokens_decoder
        framing = {hf.bos_token_id, hf.eos_token_id, hf.pad_token_id, hf.unk_token_id}
        return cls(
            vocab_size=max(vocabulary.values()) + 1,
            longest_token=max(map(len, vocabulary)),
            added_tokens={token.content: id for id, token in added.items()},
            control_tokens=frozenset(token.content for token in added.values() if token.special),
            special_tokens=hf.special_tokens_map,
            bos_id=hf.bos_token_id,
            eos_id=hf.eos_token_id,
            framing_ids=frozenset(framing & added.keys()),
            chat_template=hf.chat_template,
            has_response_template=bool(getattr(hf, "response_template", None)),
            max_length=int(min(hf.model_max_length, sys.maxsize)),
            truncation_side=hf.truncation_side,
            has_segment_ids="token_type_ids" in hf.model_input_names,
        )
