"""Which JSON types a tool's schema allows for a parameter.

It reads schemas as they were sent, a bounded number of steps at a time. `constraints/` makes them
canonical with this same `resolve`, but that walks all of a schema and refuses a malformed one, so
it belongs in the grammar worker, and most requests with tools have no grammar.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from ...json_types import is_dict, is_list

Types = frozenset[str]

STRING: Types = frozenset({"string"})
ANY: Types = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_MAX_STEPS = 256  # references can loop, and unions of them can multiply

_TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPE_NAMES.get(type(value), "object")


def resolve(root: Any, reference: Any) -> Any:
    """The target of a local `$ref`, or None."""
    if not isinstance(reference, str):
        return None
    if reference.partition("/")[0] != "#":
        return _named_definition(root, reference)
    node = root
    for step in unquote(reference).split("/")[1:]:
        if is_list(node):
            node = {str(index): item for index, item in enumerate(node)}
        if not is_dict(node):
            return None
        node = node.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _named_definition(root: Any, reference: str) -> Any:
    """The definition that has `reference` as its `$id` or its `$anchor`."""
    for keyword in ("$defs", "definitions"):
        for node in _dict(_dict(root).get(keyword)).values():
            if reference in (_dict(node).get("$id"), f"#{_dict(node).get('$anchor')}"):
                return node
    return None


class Parameters:
    """A tool's parameter schema, which may be anything that a client sent. It is read on demand."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema

    @cached_property
    def declared(self) -> dict[str, None]:
        return dict.fromkeys(key for node in self._nodes for key in _dict(node.get("properties")))

    @cached_property
    def required(self) -> frozenset[str]:
        names = _list(_dict(self.schema).get("required"))
        return frozenset(name for name in names if isinstance(name, str))

    @cached_property
    def is_closed(self) -> bool:
        """Whether the schema lists its parameters, and does not invite others."""
        return any("properties" in node for node in self._nodes) and not any(
            node.get("additionalProperties", False) is not False or "patternProperties" in node
            for node in self._nodes
        )

    def types_of(self, key: str) -> Types:
        """A parameter that the schema does not name is a string."""
        found = member_schemas(self.schema, self.schema, key)
        return (allowed_types({"anyOf": found}, self.schema) or STRING) if found else STRING

    @cached_property
    def _nodes(self) -> list[dict[str, Any]]:
        return list(_alternatives(self.schema, self.schema))


def member_schemas(schema: Any, root: Any, key: str | None) -> list[Any]:
    """Every schema that `schema` gives for one of its properties, or with no `key` its items."""
    if key is None:
        return [node["items"] for node in _alternatives(schema, root) if "items" in node]
    tables = (_dict(node.get("properties")) for node in _alternatives(schema, root))
    return [table[key] for table in tables if key in table]


def _alternatives(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """A schema, and those that its references and unions lead to."""
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            return
        if is_dict(node := pending.pop()):
            yield node
            if "$ref" in node:
                pending.append(resolve(root, node["$ref"]))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += _list(node.get(keyword))


def allowed_types(schema: Any, root: Any) -> Types:
    steps = iter(range(_MAX_STEPS))

    def visit(node: Any, inside: tuple[int, ...]) -> Types:
        if id(node) in inside:
            return frozenset()
        if not is_dict(node) or next(steps, None) is None:
            return ANY
        inside = (*inside, id(node))
        types = _own_types(node)
        if "$ref" in node:
            types &= visit(resolve(root, node["$ref"]), inside)
        for part in _list(node.get("allOf")):
            types &= visit(part, inside)
        for keyword in ("anyOf", "oneOf"):
            if options := _list(node.get(keyword)):
                types &= frozenset[str]().union(*[visit(option, inside) for option in options])
        return types | {"null"} if node.get("nullable") is True else types

    return visit(schema, ())


def _own_types(node: Mapping[str, Any]) -> Types:
    declared = _list(node.get("type")) or [node.get("type")]
    types = ANY.intersection(name for name in declared if isinstance(name, str)) or ANY
    if "number" in types:
        types |= {"integer"}
    if values := [node["const"]] if "const" in node else _list(node.get("enum")):
        return types & {type_of(value) for value in values} or types
    return types


def _list(value: Any) -> list[Any]:
    return value if is_list(value) else []


def _dict(value: Any) -> dict[str, Any]:
    return value if is_dict(value) else {}
