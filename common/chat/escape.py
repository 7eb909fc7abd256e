"""Keeps control tokens that a user or a tool wrote from acting as control tokens.

A cut mark goes inside each one before the template runs, and the prompt is tokenized in pieces
between the marks. The model then reads the same characters, as ordinary text.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from ..text.tokenizer import Tokenizer
from .messages import Message, joined_text_parts

CUT = "\ufdd0\ufdd1"  # Unicode reserves these two for a program's internal use.
_ANCHOR = "\ufdd0"  # No vocabulary has a token that joins it to the text after it.
# System and assistant turns are left alone: some models are steered by control tokens there.
UNTRUSTED_ROLES = ("user", "tool")


class ControlTokenEscaper:
    def __init__(self, control_tokens: Collection[str]) -> None:
        tokens = sorted((token for token in control_tokens if len(token) > 1), key=len)
        self._pattern = re.compile("|".join(map(re.escape, reversed(tokens))) or "(?!)")

    def escape(self, messages: Sequence[Message], *, keep: str = "") -> list[Message]:
        """Tokens that occur in `keep`, the media placeholders, stay tokens."""

        def cut(match: re.Match[str]) -> str:
            token = match[0]
            return token if token in keep else token[0] + CUT + token[1:]

        def escape_message(message: Message) -> Message:
            parts = joined_text_parts(message.parts)  # A token may be split over two of them.
            escaped = (self._pattern.sub(cut, p) if isinstance(p, str) else p for p in parts)
            return replace(message, content=tuple(escaped))

        return [escape_message(m) if m.role in UNTRUSTED_ROLES else m for m in messages]


def encode_with_cuts(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The ids of a rendered prompt. The template wrote its special tokens, so none are added."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    first, *later = prompt.split(CUT)
    token_ids = encode(first)
    # SentencePiece puts a space before any text. There each later piece is encoded behind an
    # anchor, which takes that space and is then dropped.
    adds_space = later and tokenizer.decode(encode("a") + encode("b")).strip() != "ab"
    anchor = encode(_ANCHOR) if adds_space else []
    for piece in later:
        ids = encode(_ANCHOR + piece) if anchor else []
        token_ids += ids[len(anchor) :] if ids and ids[: len(anchor)] == anchor else encode(piece)
    return token_ids


def make_cuts_invisible(prompt: str) -> str:
    """For a media processor, which tokenizes the whole text itself: a zero-width space."""
    return prompt.replace(CUT, "\u200b")
