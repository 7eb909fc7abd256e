"""Renders a conversation so that the model continues its last message."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import InvalidRequest
from ..parsing.formats.syntax import ReasoningFormat, for_prompt
from .messages import Message

Render = Callable[[Sequence[Message], bool], str]
"""Takes the messages, and whether to add the generation prompt."""

_END = "\ufdd2"  # Marks where the message's text ends. Unicode reserves it for such use.


class Rendered(NamedTuple):
    text: str
    prefill: str = ""
    """The end of `text` that belongs to the assistant's turn. The parser reads it first."""


def continue_message(
    render: Render, messages: Sequence[Message], reasoning: ReasoningFormat | None
) -> Rendered:
    *earlier, last = messages
    if last.tool_calls:
        raise InvalidRequest(
            "a message with tool calls cannot be continued; send the calls' results, or turn "
            "continue_final_message off"
        )
    if last.role != "assistant":
        marked = replace(last, content=(*last.parts, _END))
        return Rendered(_up_to_mark(render([*earlier, marked], False)))
    # Templates drop or close the reasoning of a past turn, so one that is still going on follows
    # the generation prompt. Only the template knows how an answer begins.
    opening = render(earlier, True) if earlier else ""
    row = reasoning and for_prompt(reasoning, opening)
    if row and (block := row.block_starting(last.text)):
        thought = last.text.lstrip().removeprefix(block.open)
        if row.opened_by(opening):
            return Rendered(opening + thought.lstrip(), thought.lstrip())
        return Rendered(opening + block.open + thought, thought)
    if row and row.blocks and last.reasoning and not last.text:
        opener = "" if row.opened_by(opening) else row.blocks[0].open
        return Rendered(opening + opener + last.reasoning, last.reasoning)
    if opening and not last.text:
        return Rendered(opening)
    head = _up_to_mark(render([*earlier, replace(last, content=_END)], False))
    return Rendered(head + last.text, last.text)


def _up_to_mark(prompt: str) -> str:
    head, mark, _ = prompt.rpartition(_END)
    if not mark:
        raise InvalidRequest(
            "the last message cannot be continued, as the chat template does not show its text; "
            "turn continue_final_message off"
        )
    return head
