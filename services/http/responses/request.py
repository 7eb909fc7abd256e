"""The body of a Responses request, and the `Request` that it makes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from ....common.chat.messages import Chat, Message
from ....common.constraints import Constraint
from ....common.errors import InvalidRequest
from ....common.pipeline.request import Request
from ..shared.body import Int64
from ..shared.generation import (
    GenerationBody,
    any_object,
    new_request,
    read_sampling,
    schema_constraint,
    template_variables,
)
from .items import ItemReader, ReasoningOptions, TextOptions
from .store import ResponseStore
from .tools import Toolbox

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


class ResponsesBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "background": (False,),
        "conversation": (),
        "moderation": (),
        "prompt": (),
    }
    synonyms: ClassVar[dict[str, str]] = GenerationBody.synonyms | dict.fromkeys(
        ("n_predict", "num_predict"), "max_output_tokens"
    )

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
    max_tool_calls: Int64 | None = None
    """It counts only calls to hosted tools, and this server makes none."""
    stop: str | list[str] = []


@dataclass(frozen=True, slots=True)
class ResponsesRequest:
    request: Request
    toolbox: Toolbox
    history: tuple[bytes, ...]
    """The conversation's items as JSON, if the response is to be stored."""


@dataclass(frozen=True, slots=True)
class Recalled:
    """The stored items that a body refers to, still as JSON."""

    previous: tuple[bytes, ...]
    referenced: dict[int, bytes]
    """By the place of the reference in the body's input."""

    @property
    def num_bytes(self) -> int:
        return sum(map(len, (*self.previous, *self.referenced.values())))


def recall(body: ResponsesBody, store: ResponseStore) -> Recalled:
    previous = store.get(body.previous_response_id).history if body.previous_response_id else ()
    places: dict[str, int] = {}
    for index, item in enumerate(body.input if isinstance(body.input, list) else ()):
        is_reference = item.get("type") in (None, "item_reference") and "role" not in item
        if is_reference and isinstance(id := item.get("id"), str):
            if id in places:  # Or a small body could stand for more than the whole store.
                raise InvalidRequest(f"input refers to the item {id[:100]!r} twice; remove one")
            places[id] = index
    return Recalled(previous, {index: store.get_item(id) for id, index in places.items()})


def read_request(body: ResponsesBody, model: "Model", recalled: Recalled) -> ResponsesRequest:
    previous = recalled.previous
    own = (
        [{"role": "user", "content": body.input}] if isinstance(body.input, str) else [*body.input]
    )
    for index, data in recalled.referenced.items():
        own[index] = msgspec.json.decode(data)
    toolbox = Toolbox(body.tools)
    items = ItemReader(toolbox)
    for index, data in enumerate(previous):
        items.add(msgspec.json.decode(data), f"the previous response's items[{index}]")
    for index, item in enumerate(own):
        items.add(item, f"input[{index}]")
    messages, media = items.finish()
    if not messages:
        raise InvalidRequest("input is empty; send a text, or a list of items")
    if body.instructions:
        messages.insert(0, Message("system", body.instructions))

    tools, listed, choice = toolbox.choose(body.tool_choice)
    effort = items.effort or body.reasoning.effort
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    logprobs = body.top_logprobs if wants_logprobs else None
    request = new_request(
        body,
        model,
        output_format=_read_format(items.format or body.text.format),
        prompt=Chat(messages, template_variables(body, effort), listed),
        media=media,
        sampling=read_sampling(body, model, max_tokens=body.max_output_tokens, logprobs=logprobs),
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
    )
    history = (*previous, *map(msgspec.json.encode, own)) if body.store else ()
    return ResponsesRequest(request, toolbox, history)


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
