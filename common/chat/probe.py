"""Learns what a chat template expects by rendering small conversations through it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..engine import Modality
from ..errors import InvalidRequest
from .history import TemplateTraits
from .messages import MediaSlot, Message, PastCall, Tool

Render = Callable[[Sequence[Message], Sequence[Tool], TemplateTraits], str]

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


def probe_dialect(source: str, render: Render) -> TemplateTraits:
    traits = TemplateTraits()
    if "[TOOL_CALLS]" in source:
        traits = TemplateTraits(call_ids="mistral")
    elif "<|tool_call_argument_begin|>" in source:
        traits = TemplateTraits(call_ids="kimi")
    if QUESTION.text not in _attempt(render, [QUESTION], traits):
        traits = replace(traits, content_as_parts=True)
    # A template that prints any role as it is would pass the probe alone.
    if "'developer'" in source or '"developer"' in source:
        candidate = replace(traits, has_developer_role=True)
        if SYSTEM.text in _attempt(
            render, [replace(SYSTEM, role="developer"), QUESTION], candidate
        ):
            traits = candidate
    return _probe_system(render, _probe_calls(render, traits))


def probe_shows_tools(render: Render, traits: TemplateTraits) -> bool:
    return "probe-description" in _attempt(render, [QUESTION], traits, [TOOL])


def probe_placeholder(render: Render, traits: TemplateTraits, modality: Modality) -> str:
    """What the template writes for one media item, or nothing if it cannot be told."""
    message = Message("user", ("probe-before", MediaSlot(modality), "probe-after"))
    between = _attempt(render, [message], traits).partition("probe-before")[2]
    placeholder = between.rpartition("probe-after")[0].strip()
    return "" if "'type'" in placeholder else placeholder  # A text-only template prints the list.


def _probe_system(render: Render, traits: TemplateTraits) -> TemplateTraits:
    if SYSTEM.text not in _attempt(render, [SYSTEM, QUESTION], traits):
        return replace(traits, system="in_first_question")
    # Mistral Nemo puts it in the last question, and loses it once a call follows that.
    after_call = _attempt(render, [SYSTEM, QUESTION, CALL, RESULT], traits)
    if after_call and SYSTEM.text not in after_call:
        return replace(traits, system="in_last_question")
    if SYSTEM.text not in _attempt(render, [QUESTION, ANSWER, SYSTEM, QUESTION], traits):
        return replace(traits, system="first")
    return traits


def _probe_calls(render: Render, traits: TemplateTraits) -> TemplateTraits:
    for calls in ("mapping", "string"):
        for null_content in (False, True):
            candidate = replace(traits, calls=calls, null_content_beside_calls=null_content)
            prompt = _attempt(render, [QUESTION, CALL, RESULT], candidate, [TOOL])
            # A template that wants a string prints a mapping in Python's notation.
            if "probe-value" in prompt and "{'probe_key': 'probe-value'}" not in prompt:
                return candidate
    return replace(traits, calls="in_content")


def _attempt(
    render: Render, messages: Sequence[Message], traits: TemplateTraits, tools: Sequence[Tool] = ()
) -> str:
    with contextlib.suppress(InvalidRequest):
        return render(messages, tools, traits)
    return ""
