"""The body of a Responses request, and the `Request` that it makes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from ....common.chat.messages import Chat, Message
from ....common.constraints import Constraint
from ....common.errors import InvalidRequest
from ....common.pipeline.request import Request
from ..body import Int64
from ..generation import GenerationBody, any_object, new_request, read_sampling, schema_constraint
from .items import ItemReader
from .store import ResponseStore
from .tools import Toolbox

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


class ReasoningOptions(Struct):
    effort: str | None = None


class TextOptions(Struct):
    format: dict[str, Any] | None = None


class ResponsesBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "background": (False,),
        "conversation": (),
        "moderation": (),
        "prompt": (),
    }

    input: str | list[dict[str, Any]] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, Any] = {}
    max_output_tokens: Int64 | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    include: list[str] = []
    top_logprobs: Int64 = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    """With either value an overflow is refused, and the reply says `disabled`."""
    stop: str | list[str] = []
    chat_template_kwargs: dict[str, Any] = {}


@dataclass(frozen=True, slots=True)
class ResponsesRequest:
    request: Request
    toolbox: Toolbox
    history: tuple[bytes, ...]
    """The conversation's items as JSON, if the response is to be stored."""


def read_request(body: ResponsesBody, model: "Model", store: ResponseStore) -> ResponsesRequest:
    previous = store.get(body.previous_response_id).history if body.previous_response_id else ()
    own = _resolve_references(body.input, store)
    items = ItemReader()
    for index, data in enumerate(previous):
        items.add(msgspec.json.decode(data), f"the previous response's items[{index}]")
    for index, item in enumerate(own):
        items.add(item, f"input[{index}]")
    messages, media = items.finish()
    if not messages:
        raise InvalidRequest("input is empty; send a text, or a list of items")
    if body.instructions:
        messages.insert(0, Message("system", body.instructions))

    toolbox = Toolbox(body.tools, body.tool_choice)
    effort = {"reasoning_effort": body.reasoning.effort} if body.reasoning.effort else {}
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    logprobs = body.top_logprobs if wants_logprobs else None
    request = new_request(
        body,
        model,
        output_format=_read_format(body.text.format),
        prompt=Chat(messages, effort | body.chat_template_kwargs),
        media=media,
        sampling=read_sampling(body, model, max_tokens=body.max_output_tokens, logprobs=logprobs),
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        tools=toolbox.tools,
        tool_choice=toolbox.choice,
        parallel_tool_calls=body.parallel_tool_calls,
    )
    history = (*previous, *map(msgspec.json.encode, own)) if body.store else ()
    return ResponsesRequest(request, toolbox, history)


def _resolve_references(
    input: str | list[dict[str, Any]], store: ResponseStore
) -> list[dict[str, Any]]:
    """The input's items, with each reference to a stored item replaced by that item."""
    if isinstance(input, str):
        return [{"role": "user", "content": input}]
    items, seen = [], set()
    for item in input:
        is_reference = item.get("type") in (None, "item_reference") and "role" not in item
        if is_reference and isinstance(id := item.get("id"), str):
            if id in seen:  # Or a small body could stand for a huge conversation.
                raise InvalidRequest(f"input refers to the item {id!r} twice; remove one")
            seen.add(id)
            item = msgspec.json.decode(store.get_item(id))
        items.append(item)
    return items


def _read_format(value: dict[str, Any] | None) -> Constraint | None:
    match value:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return any_object()
        case {"type": "json_schema", "schema": dict() | bool() as schema}:
            return schema_constraint(schema)
    raise InvalidRequest(
        'text.format must have the type text, json_object, or json_schema together with "schema"'
    )
