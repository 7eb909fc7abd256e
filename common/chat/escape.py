"""Keeps control tokens that a user or a tool wrote from acting as control tokens.

A cut mark goes inside each one before the template runs, and the prompt is tokenized in pieces
between the marks. The model then reads the same characters, as ordinary text.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from .messages import Message

CUT = "\ufdd0\ufdd1"  # Unicode reserves these two for a program's internal use.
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
            parts = message.parts if message.has_media else (message.text,)
            escaped = (self._pattern.sub(cut, p) if isinstance(p, str) else p for p in parts)
            return replace(message, content=tuple(escaped))

        return [escape_message(m) if m.role in UNTRUSTED_ROLES else m for m in messages]


def split_at_cuts(prompt: str) -> list[str]:
    return prompt.split(CUT)


def make_cuts_invisible(prompt: str) -> str:
    """For a media processor, which tokenizes the whole text itself: a zero-width space."""
    return prompt.replace(CUT, "\u200b")
