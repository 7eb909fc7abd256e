"""`uniqueItems` over a small enum, which llguidance's JSON Schema compiler does not enforce."""

import json
from typing import Any

from ...json_types import is_dict
from ...parsing.arguments.schema import allowed_types, resolve, type_of
from .schemas import Schema

PARAMETER_BITS = 64
"""A parametric rule of llguidance's has this many, to note which items have been written."""


def unique_constants(array: Schema, root: Schema) -> list[Any] | None:
    """The values that the items of a `uniqueItems` array may take, if they are few."""
    items = array.get("items")
    if "uniqueItems" not in array or "prefixItems" in array or not is_dict(items):
        return None
    if items.keys() == {"$ref"}:
        items = resolve(root, items["$ref"])
    if not is_dict(items) or items.keys() - {"type"} != {"enum"}:
        return None
    types = allowed_types(items, root)
    values = {json.dumps(value): value for value in items["enum"] if type_of(value) in types}
    return list(values.values()) if 0 < len(values) <= PARAMETER_BITS else None
