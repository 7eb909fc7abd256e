"""`uniqueItems` over a small enum, which llguidance's JSON Schema compiler does not enforce."""

import json
from collections.abc import Sequence
from typing import Any

from ..json_types import is_dict
from ..parsing.schema import allowed_types, resolve, type_of
from .grammar import EMPTY, PARAMETER_BITS, Expr, LarkWriter
from .schemas import Schema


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


def each_once(grammar: LarkWriter, items: Sequence[Expr], comma: Expr, array: Schema) -> Expr:
    """Some of `items` in any order. The rule's parameter has a bit for each one written."""
    low = min(int(array.get("minItems", 0)), len(items) + 1)
    high = min(int(array.get("maxItems", len(items))), len(items))
    first, later = grammar.reserve(), grammar.reserve()
    for name, before in ((first, EMPTY), (later, comma)):
        steps = [
            f"{before} {item} {later}::set_bit({bit}) "
            f"%if and(bit_clear({bit}), bit_count_lt(_, {high}))"
            for bit, item in enumerate(items)
        ]
        grammar.define(f"{name}::_", "\n  | ".join([f"{EMPTY} %if bit_count_ge(_, {low})", *steps]))
    return grammar.rule(f"{first}::0")
