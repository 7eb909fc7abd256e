"""A conversation's input items, as messages."""

from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from ....common.chat.messages import Message, PastCall
from ....common.chat.reshape import INSTRUCTION_ROLES
from ....common.errors import InvalidRequest, Unsupported
from ....common.media.inline import InlineMedia
from ..shared.body import convert
from ..shared.content import ContentReader, Part, WireContent, image_or_pdf, pdf
from .tools import SEARCH, Toolbox, ToolUpdate, flat_name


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


class CustomCallItem(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class SearchCallItem(Struct):
    arguments: dict[str, Any]
    call_id: str | None = None


class ToolsItem(Struct):
    tools: list[dict[str, Any]]
    call_id: str | None = None


class CallOutputItem(Struct):
    output: WireContent
    call_id: str | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class TextOptions(Struct):
    format: dict[str, Any] | None = None


class UpdateItem(Struct):
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: ToolUpdate | None = None


@dataclass(slots=True)
class _AssistantTurn:
    """This protocol gives an item to each of a turn's thought, text and calls."""

    thoughts: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)


class ItemReader:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._contents = ContentReader(_read_part)
        self._messages: list[Message] = []
        self._turn = _AssistantTurn()
        self.effort: str | None = None
        self.format: dict[str, Any] | None = None
        """These two are what the conversation's updates last set, and overrule the body's."""

    def add(self, item: dict[str, Any], place: str) -> None:
        match item.get("type") or "message":
            case "message":
                self._add_message(convert(item, MessageItem, place), f"{place}.content")
            case "agent_message":  # How Codex's subagents and their parent talk.
                message = convert(item | {"role": "user"}, MessageItem, place)
                self._add_message(message, f"{place}.content")
            case "reasoning":
                reasoning = convert(item, ReasoningItem, place)
                texts = reasoning.content or reasoning.summary or []
                self._turn.thoughts += [part.text for part in texts]
            case "function_call":
                call = convert(item, CallItem, place)
                name = flat_name(call.namespace, call.name)
                self._turn.calls.append(PastCall(call.call_id, name, call.arguments))
            case "custom_tool_call":
                custom = convert(item, CustomCallItem, place)
                name = flat_name(custom.namespace, custom.name)
                self._turn.calls.append(PastCall(custom.call_id, name, {"input": custom.input}))
            case "tool_search_call":
                search = convert(item, SearchCallItem, place)
                self._turn.calls.append(PastCall(search.call_id or "", SEARCH, search.arguments))
            case "additional_tools" | "tool_search_output" as kind:
                self._add_tools(convert(item, ToolsItem, place), kind, f"{place}.tools")
            case "configuration_update":
                self._update(convert(item, UpdateItem, place), place)
            case "function_call_output" | "custom_tool_call_output":
                result = convert(item, CallOutputItem, place)
                self._end_turn()
                content = self._contents.read(result.output, f"{place}.output")
                self._messages.append(Message("tool", content, tool_call_id=result.call_id or ""))
            case kind:
                raise Unsupported(
                    f"{place} is an item of type {str(kind)[:100]!r}, which is not supported; use "
                    "message, reasoning, function_call, custom_tool_call, their outputs, "
                    "additional_tools, configuration_update or item_reference"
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

    def _add_tools(self, item: ToolsItem, kind: str, place: str) -> None:
        self._end_turn()
        text = self._toolbox.add(item.tools, place, is_late=self._has_begun())
        if kind == "tool_search_output":
            text = text or f"{len(item.tools)} tools were found."
            self._messages.append(Message("tool", text, tool_call_id=item.call_id or ""))
        elif text:
            self._messages.append(Message("developer", text))

    def _update(self, item: UpdateItem, place: str) -> None:
        if item.reasoning and item.reasoning.effort:
            self.effort = item.reasoning.effort
        if item.text and item.text.format:
            self.format = item.text.format
        if item.tools:
            self._end_turn()
            text = self._toolbox.update(item.tools, f"{place}.tools", is_late=self._has_begun())
            self._messages += [Message("developer", text)] if text else []

    def _has_begun(self) -> bool:
        return any(message.role not in INSTRUCTION_ROLES for message in self._messages)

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
        case {"type": "encrypted_content", "encrypted_content": str(text)}:
            return text  # Codex's name for what our model wrote to a subagent, in the clear.
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(data)}:
            return image_or_pdf(data, place)
        case {"type": "input_file", "file_data": str(data)}:
            return pdf(data, place)
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return InlineMedia("audio", data, place)
    raise InvalidRequest(
        f"{place} is a part of type {str(part.get('type'))[:100]!r} that is malformed or not "
        "supported; use input_text, output_text, input_audio, input_image with a data URI, "
        "or input_file with a PDF in file_data"
    )
