"""A conversation, in the same form whichever protocol brought it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from ..engine import Modality
from ..errors import InvalidRequest
from ..json_types import is_dict, is_list
from ..text.json_input import decode_json

Tool = Mapping[str, Any]
"""OpenAI's `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""


@dataclass(frozen=True, slots=True)
class MediaSlot:
    """Where in a message the request's next media item stands."""

    modality: Modality
    number: int = field(default=0, compare=False)
    """Set only to follow the slot while messages are rearranged."""


@dataclass(frozen=True, slots=True)
class PastCall:
    id: str
    name: str
    arguments: str | Mapping[str, Any]
    """As the client sent them: text may be empty, or not JSON at all."""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str | tuple[str | MediaSlot, ...] = ""
    name: str = ""
    reasoning: str = ""
    tool_calls: tuple[PastCall, ...] = ()
    tool_call_id: str = ""

    @property
    def parts(self) -> tuple[str | MediaSlot, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def has_media(self) -> bool:
        return any(isinstance(part, MediaSlot) for part in self.parts)


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """For the template, such as `enable_thinking`. They come from the client."""
    listed_tools: Sequence[Tool] = ()
    """What the template lists, if that is not the request's tools as they are.

    A tool that joins later is described where it does, so the prompt's start stays cached.
    """


def joined_text_parts(parts: Sequence[str | MediaSlot]) -> list[str | MediaSlot]:
    """The parts, with each run of text as one part."""
    joined: list[str | MediaSlot] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        items = list(run)
        joined += ["".join(map(str, items))] if is_text else items
    return joined


def decode_arguments(call: PastCall) -> dict[str, Any]:
    if not isinstance(call.arguments, str):
        return dict(call.arguments)
    try:
        return msgspec.convert(decode_json(call.arguments.strip() or "{}"), dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        # The model wrote this once. It should see it again, and the conversation go on.
        return {"input": call.arguments}


def read_tools(value: Any, source: str) -> tuple[Tool, ...]:
    """Check a decoded list of tools. Templates expect each to have a parameter schema."""
    tools: list[Tool] = []
    for index, (tool, function) in enumerate(_functions(value, source)):
        parameters = function.get("parameters")
        if parameters is None:
            function = function | {"parameters": {"type": "object", "properties": dict[str, Any]()}}
        elif not isinstance(parameters, dict):
            raise InvalidRequest(f"{source}[{index}].function.parameters must be a JSON Schema")
        tools.append(tool | {"function": function})
    return tuple(tools)


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
) -> Tool:
    """A tool from another protocol's fields, in the form that `read_tools` gives."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    function = {key: value for key, value in given.items() if value is not None}
    return read_tools([{"type": "function", "function": function}], "tools")[0]


def read_past_calls(value: Any, source: str) -> tuple[PastCall, ...]:
    """Check an assistant message's decoded `tool_calls`."""
    calls: list[PastCall] = []
    for index, (call, function) in enumerate(_functions(value, source)):
        arguments = function.get("arguments") or ""
        if not (isinstance(arguments, str) or is_dict(arguments)):
            raise InvalidRequest(f"{source}[{index}].function.arguments must be a JSON string")
        calls.append(PastCall(str(call.get("id") or ""), function["name"], arguments))
    return tuple(calls)


def _functions(value: Any, source: str) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    if value is None:
        return []
    if not is_list(value):
        raise InvalidRequest(f"{source} must be a JSON array")
    pairs: list[tuple[dict[str, Any], dict[str, Any]]] = []
    for index, entry in enumerate(value):
        function = entry.get("function") if is_dict(entry) else None
        if not (is_dict(function) and isinstance(function.get("name"), str) and function["name"]):
            raise InvalidRequest(
                f'{source}[{index}] must look like {{"type": "function", '
                '"function": {"name": ...}}'
            )
        pairs.append((entry, function))
    return pairs
