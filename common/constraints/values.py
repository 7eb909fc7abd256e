"""A JSON value as a grammar.

llguidance compiles the schema itself, unless it holds `uniqueItems`. Then the arrays and objects on
the way down to that keyword are written here, and llguidance gets the parts beside them.
"""

import json
from typing import Any

from .grammar import EMPTY, Expr, LarkWriter, optional, separated
from .schemas import Schema, branches, rules_of, standalone
from .unique import each_once, unique_constants

COMMA, COLON = Expr("/, ?/"), Expr("/: ?/")
OBJECT_KEYWORDS = frozenset({"properties", "required", "additionalProperties"})
ARRAY_KEYWORDS = frozenset({"items", "minItems", "maxItems"})


def json_value(grammar: LarkWriter, schema: Schema) -> Expr:
    return JsonWriter(grammar, schema).value(schema)


class JsonWriter:
    def __init__(self, grammar: LarkWriter, root: Schema) -> None:
        self._grammar = grammar
        self._root = root
        self._names: dict[str, Expr] = {}

    def value(self, schema: Any) -> Expr:
        part = standalone(schema, self._root)
        if '"uniqueItems": true' not in json.dumps(part):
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
            schema = {keyword: v for keyword, v in schema.items() if keyword != "uniqueItems"}
        return grammar.json(standalone(schema, self._root))

    def _members(self, schema: Schema) -> Expr:
        """In the schema's order, as llguidance has them. Where some are declared, no others."""
        grammar, required = self._grammar, schema.get("required", [])
        others = schema.get("additionalProperties", True)
        declared: Schema = dict(schema.get("properties", {}))
        declared |= {key: others for key in required if key not in declared}
        if not declared and others is not False:
            key = grammar.json({"type": "string"})
            return separated(grammar.rule(f"{key} {COLON} {self.value(others)}"), COMMA)
        first = later = EMPTY  # The members from here on, when none or some came before them.
        for key, value in reversed(declared.items()):
            if value is False and key not in required:
                continue
            name = json.dumps(key, ensure_ascii=False)
            member = grammar.rule(grammar.sequence(name, COLON, self.value(value)))
            if key in required:
                first = grammar.rule(f"{member} {later}")
                later = grammar.rule(f"{COMMA} {first}")
            else:
                first = grammar.choice([f"{member} {later}", first])
                later = grammar.rule(f"{optional(f'{COMMA} {member}')} {later}")
        return first
