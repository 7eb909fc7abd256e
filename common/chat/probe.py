"""Learns what a chat template expects by rendering small conversations through it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..engine import Modality
from ..errors import InvalidRequest
from .history import Dialect
from .messages import MediaSlot, Message, PastCall, Tool

Render = Callable[[Sequence[Message], Sequence[Tool], Dialect], str]

QUESTION = Message("user", "probe-question")
ANSWER = Message("assistant", "probe-answer")
SYSTEM = Message("system", "probe-system")
CALL = Message(
    "assistant", tool_calls=(PastCall("a1b2c3d4e", "probe_tool", '{"probe_key": "probe-value"}'),)
)
RESULT = Message("tool", "probe-result", tool_call_id="a1b2c3d4e")
TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe-description",
        "parameters": {
            "type": "object",
            "properties": {"probe_key": {"type": "string", "description": "a key"}},
            "required": ["probe_key"],
        },
    },
}


def probe_dialect(source: str, render: Render) -> Dialect:
    dialect = Dialect()
    if "[TOOL_CALLS]" in source:
        dialect = Dialect(call_ids="mistral")
    elif "<|tool_call_argument_begin|>" in source:
        dialect = Dialect(call_ids="kimi")
    if QUESTION.text not in _attempt(render, [QUESTION], dialect):
        dialect = replace(dialect, content_as_parts=True)
    # A template that prints any role as it is would pass the probe alone.
    if "'developer'" in source or '"developer"' in source:
        candidate = replace(dialect, has_developer_role=True)
        if SYSTEM.text in _attempt(
            render, [replace(SYSTEM, role="developer"), QUESTION], candidate
        ):
            dialect = candidate
    return _probe_system(render, _probe_calls(render, dialect))


def probe_shows_tools(render: Render, dialect: Dialect) -> bool:
    return "probe-description" in _attempt(render, [QUESTION], dialect, [TOOL])


def probe_placeholder(render: Render, dialect: Dialect, modality: Modality) -> str:
    """What the template writes for one media item, or nothing if it cannot be told."""
    message = Message("user", ("probe-before", MediaSlot(modality), "probe-after"))
    between = _attempt(render, [message], dialect).partition("probe-before")[2]
    placeholder = between.rpartition("probe-after")[0].strip()
    return "" if "'type'" in placeholder else placeholder  # A text-only template prints the list.


def _probe_system(render: Render, dialect: Dialect) -> Dialect:
    if SYSTEM.text not in _attempt(render, [SYSTEM, QUESTION], dialect):
        return replace(dialect, system="in_first_question")
    # Mistral Nemo puts it in the last question, and loses it once a call follows that.
    after_call = _attempt(render, [SYSTEM, QUESTION, CALL, RESULT], dialect)
    if after_call and SYSTEM.text not in after_call:
        return replace(dialect, system="in_last_question")
    if SYSTEM.text not in _attempt(render, [QUESTION, ANSWER, SYSTEM, QUESTION], dialect):
        return replace(dialect, system="first")
    return dialect


def _probe_calls(render: Render, dialect: Dialect) -> Dialect:
    for calls in ("mapping", "string"):
        for null_content in (False, True):
            candidate = replace(dialect, calls=calls, null_content_beside_calls=null_content)
            prompt = _attempt(render, [QUESTION, CALL, RESULT], candidate, [TOOL])
            # A template that wants a string prints a mapping in Python's notation.
            if "probe-value" in prompt and "{'probe_key': 'probe-value'}" not in prompt:
                return candidate
    return replace(dialect, calls="in_content")


def _attempt(
    render: Render, messages: Sequence[Message], dialect: Dialect, tools: Sequence[Tool] = ()
) -> str:
    with contextlib.suppress(InvalidRequest):
        return render(messages, tools, dialect)
    return ""
