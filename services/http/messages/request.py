"""The body of a Messages request, and the `Request` that it makes."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ....common.chat.messages import Chat, Message
from ....common.constraints import Constraint, ToolChoice
from ....common.errors import InvalidRequest
from ....common.pipeline.request import Request
from ..shared.body import Int64
from ..shared.content import WireContent
from ..shared.errors import ThreadNotFound
from ..shared.generation import (
    GenerationBody,
    new_request,
    read_sampling,
    schema_constraint,
    template_variables,
)
from .tools import Toolbox
from .turns import Turn, TurnReader

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

# Claude Code begins its system prompt with this block. It is meant for Anthropic's billing, and
# holds a hash that changes with each request, which would defeat the prefix cache.
BILLING_BLOCK = "x-anthropic-billing-header"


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


def read_request(body: MessagesBody, model: "Model") -> Request:
    if body.thread and body.thread.type == "continue":
        raise ThreadNotFound("this server keeps no threads; send the whole conversation")
    if not body.messages:
        raise InvalidRequest("there are no messages; send at least one")
    choice = body.tool_choice
    toolbox = Toolbox(body.tools, choice.name)
    turns = TurnReader(toolbox)
    system = turns.contents.read(_without_billing(body.system), "system")
    messages = [Message("system", system)] if system else []
    for index, turn in enumerate(body.messages):
        messages += turns.read(turn, f"messages[{index}].content")
    if messages[-1] == Message("assistant"):
        messages.pop()  # An empty prefill is the same as none.
    is_prefill = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
    switch = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    variables = template_variables(body, body.output_config.effort, **switch)
    return new_request(
        body,
        model,
        output_format=_read_format(body.output_config.format or body.output_format),
        prompt=Chat(messages, variables, toolbox.listed),
        media=turns.contents.media,
        continue_final_message=is_prefill,
        sampling=read_sampling(
            body, model, max_tokens=1 if body.max_tokens == 0 else body.max_tokens
        ),
        thinking_token_budget=body.thinking and body.thinking.budget_tokens,
        stop=body.stop_sequences,
        tools=list(toolbox.callable.values()),
        tool_choice=ToolChoice.parse({"type": choice.type, "name": choice.name}),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
    )


def _without_billing(system: str | list[dict[str, Any]]) -> WireContent:
    if isinstance(system, str):
        return system
    return [block for block in system if not str(block.get("text")).startswith(BILLING_BLOCK)]


def _read_format(output_format: OutputFormat | None) -> Constraint | None:
    return output_format and schema_constraint(output_format.schema)
