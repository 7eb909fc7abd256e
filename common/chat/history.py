"""Writes messages and tools as the variables that one chat template expects."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from .messages import MediaSlot, Message, PastCall, Tool, decode_arguments, joined_text_parts
from .reshape import INSTRUCTION_ROLES, reshape
from .tool_prompts import describe_tools, list_functions, with_full_schema
from .traits import TemplateTraits


def write_conversation(
    messages: Sequence[Message], tools: Sequence[Tool], traits: TemplateTraits
) -> dict[str, Any]:
    if tools and traits.tools == "described":
        messages = _with_instruction(messages, describe_tools(tools, traits.tool_format))
    elif tools and traits.tools == "with_system":
        messages = _with_instruction(messages, "")
    if traits.calls_need_tools and not tools:
        traits = replace(traits, calls="in_content")
    if traits.needs_full_schemas:
        tools = [with_full_schema(tool) for tool in tools]
    history = [_write_message(message, traits) for message in reshape(messages, traits)]
    variables: dict[str, Any] = {"messages": history, "tools": None}
    if tools and traits.tools != "described":
        variables["tools"] = list(tools)
    elif traits.needs_tool_list:
        variables["tools"] = []
    if traits.tools == "functions":
        variables |= {"functions": list_functions(tools), "datetime": f"{date.today():%b %d %Y}"}
    elif tools and traits.tools == "with_system":
        history[0]["tools"] = list_functions(tools)
    return variables


def _with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    """The messages, beginning with a system message that ends with `text`."""
    if not messages or messages[0].role not in INSTRUCTION_ROLES:
        return [Message("system", text), *messages]
    first, *rest = messages
    return [replace(first, content=(*first.parts, "\n\n", text)) if text else first, *rest]


def _write_message(message: Message, traits: TemplateTraits) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.has_media or traits.content_as_parts:
        entry["content"] = [
            {"type": part.modality}
            if isinstance(part, MediaSlot)
            else {"type": "text", "text": part}
            for part in joined_text_parts(message.parts)
        ]
    if message.name:
        entry["name"] = message.name
    if message.tool_call_id:
        entry["tool_call_id"] = message.tool_call_id
    if message.reasoning or (traits.needs_reasoning and message.role == "assistant"):
        entry["reasoning_content"] = entry["reasoning"] = message.reasoning
        # gpt-oss reads this spelling, and raises if a call comes with both it and content.
        if not (message.tool_calls and message.text):
            entry["thinking"] = message.reasoning
    if message.tool_calls:
        entry["tool_calls"] = [_write_call(call, traits) for call in message.tool_calls]
        if message.text:
            entry["tool_plan"] = message.text  # Cohere's name for the text beside calls.
        elif traits.null_content_beside_calls:
            entry["content"] = None
    return entry


def _write_call(call: PastCall, traits: TemplateTraits) -> dict[str, Any]:
    arguments: Any = decode_arguments(call)
    if traits.calls == "string":
        is_text = isinstance(call.arguments, str) and call.arguments.strip()
        arguments = call.arguments if is_text else json.dumps(arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
