"""Which JSON types a tool's schema allows for a parameter, and what a raw value then means."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ..json_types import is_dict, is_list
from .json_values import loads
from .literals import python_to_json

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
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        if is_list(node):
            node = {str(index): item for index, item in enumerate(node)}
        if not is_dict(node):
            return None
        node = node.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def parameter_types(parameters: Any, key: str) -> Types:
    """A parameter that the schema does not name is a string."""
    found = [allowed_types(schema, parameters) for schema in _declarations(parameters, key)]
    return frozenset[str]().union(*found) or STRING


def _declarations(root: Any, key: str) -> Iterator[Any]:
    pending = [root]
    for _ in range(_MAX_STEPS):
        if not pending:
            return
        if is_dict(node := pending.pop()):
            if is_dict(properties := node.get("properties")) and key in properties:
                yield properties[key]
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


def typed_json(text: str, types: Types) -> str | None:
    """The JSON that a raw value stands for, or None if it stays a string."""
    try:
        value = loads(spelled := text.strip())
    except ValueError:
        try:
            value = loads(spelled := python_to_json(text) or "")
        except ValueError:
            return None
    if "string" in types and (isinstance(value, str) or type_of(value) not in types):
        return None
    return spelled
