"""A JSON value as a grammar.

llguidance compiles the schema itself, unless it holds `uniqueItems` or an object with very many
optional properties. Then the arrays and objects on the way down to those are written here, and
llguidance gets the parts beside them.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from ..schema.schemas import LARK, Schema, branches, rewrite, rules_of, standalone
from ..schema.unique import unique_constants
from . import lexemes
from .lark_input import to_gbnf
from .writer import EMPTY, Expr, LarkWriter, check_width, optional, separated

COMMA, COLON = Expr("/, ?/"), Expr("/: ?/")
OBJECT_KEYWORDS = frozenset({"properties", "required", "additionalProperties"})
ARRAY_KEYWORDS = frozenset({"items", "minItems", "maxItems"})
# llguidance's own rules give its parser four items for each optional property. Ours give one.
MANY_OPTIONAL = 128
GROUP_SIZE = 16


class _Members(NamedTuple):
    """One or more of an object's members, with commas between them."""

    rule: Expr
    is_required: bool


def json_value(grammar: LarkWriter, schema: Schema) -> Expr:
    return JsonWriter(grammar, schema).value(schema)


class JsonWriter:
    def __init__(self, grammar: LarkWriter, root: Schema) -> None:
        self._grammar = grammar
        self._root = root
        self._names: dict[str, Expr] = {}

    def value(self, schema: Any) -> Expr:
        part = standalone(schema, self._root)
        if LARK in part:
            return lexemes.translate(self._grammar, to_gbnf(part[LARK], in_json=True))
        if '"uniqueItems": true' not in json.dumps(part) and not _has_many_optional(part):
            return self._grammar.json(part)
        identity = json.dumps(schema)
        if (name := self._names.get(identity)) is None:
            name = self._names[identity] = self._grammar.reserve()
            options = [self._branch(branch) for branch in branches(schema, self._root)]
            self._grammar.define(name, self._grammar.choice(options))
        return name

    def _branch(self, schema: Schema) -> Expr:
        grammar = self._grammar
        if schema["type"] == "array" and rules_of(schema) <= ARRAY_KEYWORDS | {"uniqueItems"}:
            if constants := unique_constants(schema, self._root):
                items = [grammar.json({"const": constant}) for constant in constants]
                return grammar.sequence("[", each_once(grammar, items, COMMA, schema), "]")
            if "uniqueItems" not in schema and schema.get("items") is not False:
                item = self.value(schema.get("items", True))
                counts = schema.get("minItems", 0), schema.get("maxItems")
                return grammar.sequence("[", separated(item, COMMA, *counts), "]")
        if schema["type"] == "object" and rules_of(schema) <= OBJECT_KEYWORDS:
            return grammar.sequence("{", self._members(schema), "}")
        if schema["type"] not in ("array", "object"):
            skipped = {"uniqueItems", "items", "properties"}
            schema = {keyword: v for keyword, v in schema.items() if keyword not in skipped}
        if _has_many_optional(part := standalone(schema, self._root)):
            rules = ", ".join(sorted(rules_of(schema)))
            raise InvalidRequest(f"{rules} cannot be enforced around so many optional properties")
        return grammar.json(part)

    def _members(self, schema: Schema) -> Expr:
        """In the schema's order, as llguidance has them. Where some are declared, no others."""
        grammar, required = self._grammar, schema.get("required", [])
        others = schema.get("additionalProperties", True)
        declared: Schema = dict(schema.get("properties", {}))
        declared |= {key: others for key in required if key not in declared}
        if not declared and others is not False:
            key = grammar.json({"type": "string"})
            return separated(grammar.rule(f"{key} {COLON} {self.value(others)}"), COMMA)
        check_width(len(declared) - len(required), "optional properties")
        members = [
            _Members(
                grammar.sequence(json.dumps(key, ensure_ascii=False), COLON, self.value(value)),
                key in required,
            )
            for key, value in declared.items()
            if value is not False or key in required
        ]
        if not members:
            return EMPTY
        while len(members) > 1:  # A tree, since a chain of rules would be too deep.
            starts = range(0, len(members), GROUP_SIZE)
            members = [self._in_order(members[start : start + GROUP_SIZE]) for start in starts]
        return members[0].rule if members[0].is_required else optional(members[0].rule)

    def _in_order(self, parts: list[_Members]) -> _Members:
        """At least one of the parts, and all that are required."""
        beginnings: list[str] = []  # The ways to write the parts from here on.
        rest, is_required = EMPTY, False
        for part in reversed(parts):
            beginnings = [f"{part.rule} {rest}", *([] if part.is_required else beginnings)]
            is_required |= part.is_required
            more = f"{COMMA} {self._grammar.choice(beginnings)}"
            rest = self._grammar.rule(more if is_required else f"{more} | {EMPTY}")
        return _Members(self._grammar.choice(beginnings), is_required)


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


def _has_many_optional(schema: Schema) -> bool:
    counts = [0]

    def count(node: Schema) -> Schema:
        counts.append(len(node.get("properties", ())) - len(node.get("required", ())))
        return node

    rewrite(schema, count)
    return max(counts) > MANY_OPTIONAL
