"""Keeps control tokens that a user or a tool wrote from acting as control tokens.

A cut mark goes inside each one before the template runs, and the prompt is tokenized in pieces
between the marks. The model then reads the same characters, as ordinary text.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, cast

from ..json_types import is_dict
from ..text.tokenizer import Tokenizer
from .messages import Message, joined_text_parts
from .reshape import INSTRUCTION_ROLES

CUT = "\ufdd0\ufdd1"  # Unicode reserves these two for a program's internal use.
_ANCHOR = "\ufdd0"  # No vocabulary has a token that joins it to the text after it.


class ControlTokenEscaper:
    def __init__(self, control_tokens: Collection[str]) -> None:
        tokens = sorted((token for token in control_tokens if len(token) > 1), key=len)
        self._pattern = re.compile("|".join(map(re.escape, reversed(tokens))) or "(?!)")

    def escape(self, messages: Sequence[Message]) -> list[Message]:
        """Some models are steered by control tokens in the opening instructions or in their own
        turns, so those are left alone. Later instructions quote files, and describe new tools.
        """
        opening = list(takewhile(lambda m: m.role in INSTRUCTION_ROLES, messages))
        rest = messages[len(opening) :]
        return opening + [m if m.role == "assistant" else self._in_content(m) for m in rest]

    def escape_everywhere(self, message: Message) -> Message:
        """In any role's content, reasoning and calls."""
        calls = tuple(replace(c, arguments=self.in_json(c.arguments)) for c in message.tool_calls)
        reasoning = self.escape_text(message.reasoning)
        return replace(self._in_content(message), reasoning=reasoning, tool_calls=calls)

    def in_json(self, value: Any) -> Any:
        if is_dict(value):
            return {self.escape_text(key): self.in_json(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.in_json(each) for each in cast(Sequence[Any], value)]
        return self.escape_text(value) if isinstance(value, str) else value

    def _in_content(self, message: Message) -> Message:
        parts = joined_text_parts(message.parts)  # A token may be split over two of them.
        return replace(
            message,
            content=tuple(self.escape_text(p) if isinstance(p, str) else p for p in parts),
            name=self.escape_text(message.name),
            tool_call_id=self.escape_text(message.tool_call_id),
        )

    def escape_text(self, text: str) -> str:
        return self._pattern.sub(lambda match: match[0][0] + CUT + match[0][1:], text)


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
