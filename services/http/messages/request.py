"""The body of a Messages request, and the `Request` that it makes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ....common.chat.messages import Chat, Message, PastCall, Tool, function_tool
from ....common.constraints import Constraint, ToolChoice
from ....common.errors import InvalidRequest, Unsupported
from ....common.pipeline.request import InlineMedia, Request
from ..body import Int64, convert
from ..content import ContentReader, Part, WireContent
from ..errors import ThreadNotFound
from ..generation import (
    GenerationBody,
    effort_variables,
    new_request,
    read_sampling,
    schema_constraint,
)

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

# Claude Code begins its system prompt with this block. It is meant for Anthropic's billing, and
# holds a hash that changes with each request, which would defeat the prefix cache.
BILLING_BLOCK = "x-anthropic-billing-header"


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


class ClientTool(Struct):
    name: Annotated[str, Meta(min_length=1)]
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class ToolChoiceBody(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class Thread(Struct):
    type: Literal["create", "continue"]


class MessagesBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
    }

    messages: list[Turn]
    system: str | list[dict[str, Any]] = ""
    max_tokens: Int64 | None = None
    stop_sequences: list[str] = []
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoiceBody = msgspec.field(default_factory=ToolChoiceBody)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    """Where `output_config.format` was while it was in beta."""
    thread: Thread | None = None
    chat_template_kwargs: dict[str, Any] = {}


def read_request(body: MessagesBody, model: "Model") -> Request:
    if body.thread and body.thread.type == "continue":
        raise ThreadNotFound("this server keeps no threads; send the whole conversation")
    if not body.messages:
        raise InvalidRequest("there are no messages; send at least one")
    contents = ContentReader(_read_part)
    system = contents.read(_without_billing(body.system), "system")
    messages = [Message("system", system)] if system else []
    for index, turn in enumerate(body.messages):
        messages += _read_turn(turn, f"messages[{index}].content", contents)
    if messages[-1] == Message("assistant"):
        messages.pop()  # An empty prefill is the same as none.
    is_prefill = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
    choice = body.tool_choice
    return new_request(
        body,
        model,
        output_format=_read_format(body.output_config.format or body.output_format),
        prompt=Chat(messages, _read_variables(body)),
        media=contents.media,
        continue_final_message=is_prefill,
        sampling=read_sampling(body, model, max_tokens=body.max_tokens),
        thinking_token_budget=body.thinking and body.thinking.budget_tokens,
        stop=body.stop_sequences,
        tools=[_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)],
        tool_choice=ToolChoice.parse({"type": choice.type, "name": choice.name}),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
    )


def _without_billing(system: str | list[dict[str, Any]]) -> WireContent:
    if isinstance(system, str):
        return system
    return [block for block in system if not str(block.get("text")).startswith(BILLING_BLOCK)]


def _read_variables(body: MessagesBody) -> dict[str, Any]:
    variables = effort_variables(body.output_config.effort)
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    return variables | body.chat_template_kwargs


def _read_format(output_format: OutputFormat | None) -> Constraint | None:
    return output_format and schema_constraint(output_format.schema)


def _read_tool(tool: dict[str, Any], field: str) -> Tool:
    if (kind := tool.get("type")) not in (None, "custom"):
        raise Unsupported(
            f"{field} is Anthropic's own tool {str(kind)[:100]!r}, which this server does not "
            "have; leave it out, or define it with an input_schema"
        )
    own = convert(tool, ClientTool, field)
    return function_tool(own.name, own.description, own.input_schema, own.strict)


def _read_turn(turn: Turn, field: str, contents: ContentReader) -> Iterator[Message]:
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
                yield _read_result(convert(block, ToolResult, place), place, contents)
            case "assistant", {"type": "tool_use"}:
                use = convert(block, ToolUse, place)
                calls.append(PastCall(use.id, use.name, use.input))
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # Only Anthropic can decrypt it.
            case _:
                parts.append(_read_part(block, place))
    if parts or not has_results:
        content = contents.join(parts)
        yield Message(turn.role, content, reasoning="\n".join(thoughts), tool_calls=tuple(calls))


def _read_result(result: ToolResult, field: str, contents: ContentReader) -> Message:
    content = contents.read(result.content, f"{field}.content")
    if result.is_error:  # No chat template has a place for the flag.
        content = f"Error: {content}" if isinstance(content, str) else ("Error: ", *content)
    return Message("tool", content, tool_call_id=result.tool_use_id)


def _read_part(block: dict[str, Any], field: str) -> Part:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "source": {"data": str(data)} | {"url": str(data)}}:
            return InlineMedia("image", data, field)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            headings = (block.get("title"), block.get("context"))
            return "\n".join([*(line for line in headings if isinstance(line, str)), text])
    raise InvalidRequest(
        f"{field} is a block of type {str(block.get('type'))[:100]!r} that is malformed, out of "
        "place or not supported; use text, image (in base64), document (in plain text), a user's "
        "tool_result, or an assistant's thinking and tool_use"
    )
