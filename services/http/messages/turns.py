"""A Messages request's turns and their blocks, as messages."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from ....common.chat.messages import Message, PastCall
from ....common.errors import InvalidRequest
from ....common.media.inline import InlineMedia
from ..shared.body import convert
from ..shared.content import ContentReader, Part, WireContent, pdf
from .tools import Toolbox


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Struct):
    tool_use_id: str
    content: WireContent = None
    is_error: bool | None = None


class Text(Struct):
    text: str


class SearchResult(Struct):
    title: str
    source: str
    content: list[Text]


class TurnReader:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.contents = ContentReader(self._read_part)

    def read(self, turn: Turn, field: str) -> Iterator[Message]:
        """Each tool result in a turn becomes a message of its own, before the rest of the turn."""
        if isinstance(turn.content, str):
            yield Message(turn.role, turn.content)
            return
        parts: list[Part] = []
        thoughts: list[str] = []
        calls: list[PastCall] = []
        has_results = False
        for index, block in enumerate(turn.content):
            place = f"{field}[{index}]"
            match turn.role, block:
                case "user", {"type": "tool_result"}:
                    has_results = True
                    yield self._read_result(convert(block, ToolResult, place), place)
                case "assistant", {"type": "tool_use"}:
                    use = convert(block, ToolUse, place)
                    calls.append(PastCall(use.id, use.name, use.input))
                case "assistant", {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                case "assistant", {"type": "redacted_thinking"}:
                    pass  # Only Anthropic can decrypt it.
                case _:
                    parts.append(self._read_part(block, place))
        if parts or not has_results:
            content, reasoning = self.contents.join(parts), "\n".join(thoughts)
            yield Message(turn.role, content, reasoning=reasoning, tool_calls=tuple(calls))

    def _read_result(self, result: ToolResult, field: str) -> Message:
        content = self.contents.read(result.content, f"{field}.content")
        if result.is_error:  # No chat template has a place for the flag.
            content = f"Error: {content}" if isinstance(content, str) else ("Error: ", *content)
        return Message("tool", content, tool_call_id=result.tool_use_id)

    def _read_part(self, block: dict[str, Any], field: str) -> Part:
        match block:
            case {"type": "text", "text": str(text)}:
                return text
            case {"type": "image", "source": {"data": str(data)} | {"url": str(data)}}:
                return InlineMedia("image", data, field)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _heading(block) + text
            case {"type": "document", "source": {"data": str(data)} | {"url": str(data)}}:
                return pdf(data, field, _heading(block))
            case {"type": "search_result"}:
                found = convert(block, SearchResult, field)
                return "\n".join([found.title, found.source, *(p.text for p in found.content)])
            case {"type": "tool_reference"}:
                return self._toolbox.add(block, field)
            case {"type": "tool_addition", "tool": dict(tool)}:
                return self._toolbox.add(tool, field)
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return self._toolbox.remove(name)
        raise InvalidRequest(
            f"{field} is a block of type {str(block.get('type'))[:100]!r} that is malformed, out "
            "of place or not supported; use text, image (in base64), document (plain text or a "
            "PDF), search_result, a user's tool_result, or an assistant's thinking and tool_use"
        )


def _heading(document: dict[str, Any]) -> str:
    lines = document.get("title"), document.get("context")
    return "".join(f"{line}\n" for line in lines if isinstance(line, str))
