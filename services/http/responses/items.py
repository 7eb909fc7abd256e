"""A conversation's input items, as messages."""

from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from ....common.chat.messages import Message, PastCall
from ....common.errors import InvalidRequest, Unsupported
from ....common.pipeline.request import InlineMedia
from ..body import convert
from ..content import ContentReader, Part, WireContent
from .tools import flat_name


class MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: WireContent = None


class Text(Struct):
    text: str


class ReasoningItem(Struct):
    content: list[Text] | None = None
    summary: list[Text] | None = None


class CallItem(Struct):
    call_id: str
    name: str
    arguments: str = ""
    namespace: str | None = None


class CallOutputItem(Struct):
    output: WireContent
    call_id: str | None = None


@dataclass(slots=True)
class _AssistantTurn:
    """This protocol gives an item to each of a turn's thought, text and calls."""

    thoughts: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)


class ItemReader:
    def __init__(self) -> None:
        self._contents = ContentReader(_read_part)
        self._messages: list[Message] = []
        self._turn = _AssistantTurn()

    def add(self, item: dict[str, Any], place: str) -> None:
        match item.get("type") or "message":
            case "message":
                self._add_message(convert(item, MessageItem, place), f"{place}.content")
            case "reasoning":
                reasoning = convert(item, ReasoningItem, place)
                texts = reasoning.content or reasoning.summary or []
                self._turn.thoughts += [part.text for part in texts]
            case "function_call":
                call = convert(item, CallItem, place)
                name = flat_name(call.namespace, call.name)
                self._turn.calls.append(PastCall(call.call_id, name, call.arguments))
            case "function_call_output":
                result = convert(item, CallOutputItem, place)
                self._end_turn()
                content = self._contents.read(result.output, f"{place}.output")
                self._messages.append(Message("tool", content, tool_call_id=result.call_id or ""))
            case kind:
                raise Unsupported(
                    f"{place} is an item of type {str(kind)[:100]!r}, which is not supported; use "
                    "message, reasoning, function_call, function_call_output or item_reference"
                )

    def finish(self) -> tuple[list[Message], list[InlineMedia]]:
        self._end_turn()
        return self._messages, self._contents.media

    def _add_message(self, message: MessageItem, place: str) -> None:
        content = message.content
        if message.role != "assistant":
            self._end_turn()
            self._messages.append(Message(message.role, self._contents.read(content, place)))
        elif isinstance(content, list):
            self._turn.parts += [_read_part(p, f"{place}[{i}]") for i, p in enumerate(content)]
        else:
            self._turn.parts.append(content or "")

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, _AssistantTurn()
        if turn.thoughts or turn.parts or turn.calls:
            content, reasoning = self._contents.join(turn.parts), "\n".join(turn.thoughts)
            self._messages.append(
                Message("assistant", content, reasoning=reasoning, tool_calls=tuple(turn.calls))
            )


def _read_part(part: dict[str, Any], place: str) -> Part:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(data)}:
            return InlineMedia("image", data, place)
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return InlineMedia("audio", data, place)
    raise InvalidRequest(
        f"{place} is a part of type {str(part.get('type'))[:100]!r} that is malformed or not "
        "supported; use input_text, output_text, input_audio, or input_image with a data URI"
    )
