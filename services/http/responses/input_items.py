"""The items that a stored response was made from, a page at a time."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ....common.errors import InvalidRequest
from ..shared.wire import JsonObject
from .store import StoredResponse


class Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Named(Struct):
    id: object = None


def list_input_items(stored: StoredResponse, query: Mapping[str, str]) -> JsonObject:
    try:
        page = msgspec.convert(dict(query), Page, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the query has the wrong form ({error!s:.500})") from None
    items: dict[str, bytes] = {}
    for index, data in enumerate(stored.history[: len(stored.history) - len(stored.output)]):
        own = msgspec.json.decode(data, type=_Named).id
        is_usable = own and isinstance(own, str) and own not in items
        items[str(own) if is_usable else f"item_{stored.id.removeprefix('resp_')}{index:04x}"] = (
            data
        )
    ids = list(items if page.order == "asc" else reversed(items))
    if page.after:
        if page.after not in items:
            raise InvalidRequest("after names none of this response's input items")
        ids = ids[ids.index(page.after) + 1 :]
    shown = ids[: page.limit]
    return {
        "object": "list",
        "data": [_completed(msgspec.json.decode(items[id])) | {"id": id} for id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": len(ids) > page.limit,
    }


def _completed(item: JsonObject) -> JsonObject:
    """A request may abbreviate an item, which a listing spells in full."""
    item = item | {
        "type": item.get("type") or "message",
        "status": item.get("status") or "completed",
    }
    if item["type"] == "message" and not isinstance(item.get("content"), list):
        is_output = item["role"] == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        item["content"] = [part | {"text": item.get("content") or ""}]
    return item
