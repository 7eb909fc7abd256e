"""Writes messages in the traits that one chat template expects."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from .messages import MediaSlot, Message, PastCall

MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
KIMI_ID = re.compile(r"functions\..+:\d+")


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateTraits:
    has_developer_role: bool = False
    system: Literal["anywhere", "first", "in_first_question", "in_last_question"] = "anywhere"
    content_as_parts: bool = False
    calls: Literal["mapping", "string", "in_content"] = "mapping"
    """How a past call's arguments are passed, or that the template has no place for calls."""
    null_content_beside_calls: bool = False
    call_ids: Literal["any", "mistral", "kimi"] = "any"


def write_history(messages: Sequence[Message], traits: TemplateTraits) -> list[dict[str, Any]]:
    messages = _link_results(_place_system(messages, traits), traits)
    return [_write_message(message, traits) for message in messages]


def _place_system(messages: Sequence[Message], traits: TemplateTraits) -> Sequence[Message]:
    if not traits.has_developer_role:
        messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    instructions = [m for m in messages if m.role in ("system", "developer")]
    if not instructions or traits.system == "anywhere":
        return messages
    text = "\n\n".join(message.text for message in instructions)
    others = [m for m in messages if m.role not in ("system", "developer")]
    if traits.system == "first":
        return [Message(instructions[0].role, text), *others]
    questions = [index for index, message in enumerate(others) if message.role == "user"]
    if not questions:
        return [Message("user", text), *others]
    index = questions[0 if traits.system == "in_first_question" else -1]
    others[index] = replace(others[index], content=(f"{text}\n\n", *others[index].parts))
    return others


def _link_results(messages: Sequence[Message], traits: TemplateTraits) -> list[Message]:
    """Give each call an id that the template accepts, and each result its call's id and name."""
    linked: list[Message] = []
    numbers = itertools.count()
    unanswered: dict[str, list[PastCall]] = {}
    for message in messages:
        if message.tool_calls:
            calls = [replace(c, id=_call_id(c, next(numbers), traits)) for c in message.tool_calls]
            unanswered = {}
            for original, call in zip(message.tool_calls, calls, strict=True):
                unanswered.setdefault(original.id, []).append(call)
            message = replace(message, tool_calls=tuple(calls))
        elif message.role == "tool":
            # A result without an id answers the earliest open call.
            waiting = unanswered.get(message.tool_call_id) or next(
                filter(None, () if message.tool_call_id else unanswered.values()), None
            )
            if waiting:
                call = waiting.pop(0)
                message = replace(message, tool_call_id=call.id, name=message.name or call.name)
            else:
                orphan = PastCall(message.tool_call_id, message.name, "")
                message = replace(message, tool_call_id=_call_id(orphan, 0, traits))
        linked.append(message)
    return linked


def _call_id(call: PastCall, number: int, traits: TemplateTraits) -> str:
    if traits.call_ids == "kimi" and not KIMI_ID.fullmatch(call.id):
        return f"functions.{call.name}:{number}"
    if not call.id or (traits.call_ids == "mistral" and not MISTRAL_ID.fullmatch(call.id)):
        return hashlib.sha256(f"{number}:{call.id}".encode()).hexdigest()[:9]
    return call.id


def _write_message(message: Message, traits: TemplateTraits) -> dict[str, Any]:
    if message.tool_calls and traits.calls == "in_content":
        lines = [message.text, *map(_spell_call, message.tool_calls)]
        message = replace(message, content="\n".join(filter(None, lines)), tool_calls=())
    entry: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.has_media or traits.content_as_parts:
        entry["content"] = [
            {"type": part.modality}
            if isinstance(part, MediaSlot)
            else {"type": "text", "text": part}
            for part in message.parts
        ]
    if message.name:
        entry["name"] = message.name
    if message.tool_call_id:
        entry["tool_call_id"] = message.tool_call_id
    if message.reasoning:
        entry["reasoning_content"] = entry["reasoning"] = message.reasoning
        # gpt-oss reads this spelling, and raises if a call comes with both it and content.
        if not (message.tool_calls and message.text):
            entry["thinking"] = message.reasoning
    if message.tool_calls:
        entry["tool_calls"] = [_write_call(call, traits) for call in message.tool_calls]
        if traits.null_content_beside_calls and not message.text:
            entry["content"] = None
    return entry


def _write_call(call: PastCall, traits: TemplateTraits) -> dict[str, Any]:
    arguments: Any = _decode_arguments(call)
    if traits.calls == "string":
        is_text = isinstance(call.arguments, str) and call.arguments.strip()
        arguments = call.arguments if is_text else json.dumps(arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _spell_call(call: PastCall) -> str:
    """Templates with no place for calls (SmolLM3's) expect them in the text, as hermes has them."""
    body = json.dumps({"name": call.name, "arguments": _decode_arguments(call)}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


def _decode_arguments(call: PastCall) -> dict[str, Any]:
    if not isinstance(call.arguments, str):
        return dict(call.arguments)
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        # The model wrote this once. It should see it again, and the conversation go on.
        return {"input": call.arguments}
