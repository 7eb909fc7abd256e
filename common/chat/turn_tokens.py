"""Learns from a chat template which added tokens frame its turns, and which one ends a reply.

A checkpoint's own files cannot be relied on for either: DeepSeek's turn markers are not flagged
`special`, and a merged fine-tune often names its base model's end token.
"""

import contextlib
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from ..errors import InvalidRequest
from ..text.tokenizer import Tokenizer
from .messages import Chat, Message, Tool
from .probe import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, SYSTEM, TOOL
from .template import ChatTemplate

# Words, runs of blanks and runs of punctuation are added to vocabularies too, and are only text.
_MARKUP = re.compile(r"(?=.*[^\W_])(?=.*[^\w\s▁])", re.DOTALL)
_THOUGHT = "probe-thought"


def framing_tokens(template: ChatTemplate, tokenizer: Tokenizer) -> frozenset[str]:
    """The added tokens that the template can write. Some it names, and some it puts together."""
    history = [SYSTEM, QUESTION, CALL, RESULT, ANSWER, FOLLOW_UP]
    written = template.source + _render(template, history) + _render(template, history, [TOOL])
    return frozenset(markers_in(written, tokenizer))


def end_of_turn(
    template: ChatTemplate, tokenizer: Tokenizer, known_ids: Collection[int]
) -> int | None:
    """The token after a reply's text. Of several, one that the checkpoint names is preferred."""

    def after_answer(prompt: str) -> list[str]:
        ending = prompt.partition(ANSWER.text)[2].partition(FOLLOW_UP.text)[0]
        return markers_in(ending, tokenizer)

    finished = _render(template, [QUESTION, replace(ANSWER, reasoning=_THOUGHT)], opens_turn=False)
    last = after_answer(finished)
    followed = after_answer(_render(template, [QUESTION, ANSWER, FOLLOW_UP]))
    # Where the two part, one ends the document and the other begins the user's turn.
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(last, followed, strict=False))
    closing = [token for token, _ in shared] or last[:1] or followed[:1]

    # A token that closes a part of the reply, such as its reasoning, must not end the whole.
    inner = finished.partition(_THOUGHT)[2].partition(ANSWER.text)[0]
    if reasoning := template.formats.reasoning:
        inner += "".join(closer for block in reasoning.blocks for closer in block.close)
        inner += "".join(closer for _, closer in reasoning.wrappers)
    ids = [
        id
        for token in closing
        if (id := tokenizer.added_tokens[token]) in known_ids or token not in inner
    ]
    return min(
        ids, key=lambda id: (id not in known_ids, id not in tokenizer.special_ids), default=None
    )


def markers_in(text: str, tokenizer: Tokenizer) -> list[str]:
    """The added tokens in `text` that are markup, in their order."""
    present = [
        token
        for token in tokenizer.added_tokens
        if token in text
        and token.strip()
        and (token in tokenizer.control_tokens or _MARKUP.match(token))
    ]
    longest_first = sorted(present, key=len, reverse=True)
    return re.findall("|".join(map(re.escape, longest_first)) or "(?!)", text)


def _render(
    template: ChatTemplate,
    messages: Sequence[Message],
    tools: Sequence[Tool] = (),
    *,
    opens_turn: bool = True,
) -> str:
    with contextlib.suppress(InvalidRequest):
        return template.render_prompt(Chat(messages), tools, add_generation_prompt=opens_turn).text
    return ""
