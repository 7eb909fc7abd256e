"""Rewrites a JSON Schema of any draft into one form, which the rest of this package relies on.

A canonical schema is in draft 2020-12, holds only keywords that restrict a value, and refers only
to `#/$defs/NAME`. It allows the same values as the original.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urldefrag, urljoin

from ...errors import InvalidRequest
from ...json_types import is_dict, is_list
from ...parsing.arguments.schema import resolve
from .schemas import SCHEMA_MAPS, SUBSCHEMAS, Schema, as_schema, rewrite

_KEYWORDS = frozenset(
    {"$ref", "type", "enum", "const", "minLength", "maxLength", "pattern", "format"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minItems", "maxItems", "uniqueItems", "minContains", "maxContains"}
    | {"required", "dependentRequired", "minProperties", "maxProperties"}
    | (SUBSCHEMAS | SCHEMA_MAPS) - {"$defs"}
)
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DATA = ("const", "enum", "default", "examples")

# Any other format is an annotation, as the specification has it.
_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_PYDANTIC_UUIDS = {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-"
    "[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
    for version in range(1, 9)
}


def canonical(schema: Any) -> Schema:
    as_schema(schema)
    references = _References(schema)
    names: dict[int, str] = {}
    pending: list[Any] = []

    def edit(original: Schema) -> Schema:
        node = dict(original)
        for keyword in _REFERENCES:
            if keyword in node:
                target = references.follow(original, node[keyword])
                if id(target) not in names:
                    names[id(target)] = f"d{len(names)}"
                    pending.append(target)
                node["$ref"] = f"#/$defs/{names[id(target)]}"
        for update in (_update_array, _update_object, _update_bounds, _update_format):
            update(node)
        return {keyword: value for keyword, value in node.items() if keyword in _KEYWORDS}

    result = as_schema(rewrite(schema, edit))
    for target in pending:  # It grows as definitions turn out to need others.
        result.setdefault("$defs", {})[names[id(target)]] = rewrite(target, edit)
    return result


class _References:
    """Follows `$ref` by pointer, `$anchor` and `$id`, within one document.

    The libraries for this hold a schema to one draft's rules, and real schemas mix drafts.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self._bases: dict[int, str] = {}
        self._named: dict[tuple[str, str], Any] = {("", ""): root}
        self._index(root, "")

    def follow(self, node: Schema, reference: Any) -> Any:
        target = None
        if isinstance(reference, str):
            document, fragment = _absolute(self._bases.get(id(node), ""), reference)
            target = self._named.get((document, fragment))
            if target is None:
                target = resolve(self._named.get((document, "")), f"#{fragment}")
            if target is None:  # Generators put an `$id` on every part, and still mean the root.
                target = resolve(self._root, reference)
        if not (is_dict(target) or isinstance(target, bool)):
            raise InvalidRequest(
                f"$ref {str(reference)[:100]!r} names no part of the schema, and remote references "
                "are never fetched; put the definition under $defs and refer to #/$defs/NAME"
            )
        return target

    def _index(self, node: Schema | bool, base: str) -> None:
        if isinstance(node, bool):
            return
        if isinstance(identifier := node.get("$id", node.get("id")), str):
            base, fragment = _absolute(base, identifier)
            if not fragment.startswith("/"):
                self._named.setdefault((base, fragment), node)
        if node is self._root:
            self._named[base, ""] = node
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(anchor := node.get(keyword), str):
                self._named.setdefault((base, anchor), node)
        self._bases[id(node)] = base
        for child in _children(node):
            self._index(child, base)


def _children(node: Schema) -> Iterator[Schema]:
    """What may be a schema. Definitions also stand under keywords that no draft knows."""
    for keyword, value in node.items():
        if keyword in (*SCHEMA_MAPS, "definitions") and is_dict(value):
            value = list(value.values())
        if keyword not in _DATA:
            items: list[Any] = value if is_list(value) else [value]
            yield from (item for item in items if is_dict(item))


def _absolute(base: str, reference: str) -> tuple[str, str]:
    document, fragment = urldefrag(reference)
    return urljoin(base, document), fragment


def _update_array(node: Schema) -> None:
    if is_list(node.get("items")):
        if prefix := node.pop("items"):
            node["prefixItems"] = prefix
        if "additionalItems" in node:
            node["items"] = node["additionalItems"]
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]


def _update_object(node: Schema) -> None:
    if is_dict(dependencies := node.get("dependencies")):
        for name, needs in dependencies.items():
            keyword = "dependentRequired" if is_list(needs) else "dependentSchemas"
            node[keyword] = node.get(keyword, {}) | {name: needs}
    if isinstance(node.get("required"), bool | None):
        node.pop("required", None)  # Draft 3 marks the property itself; its parent has read that.
    required, properties = node.get("required", []), node.get("properties")
    if is_list(required):
        members: dict[str, Any] = properties if is_dict(properties) else {}
        marked = [k for k, v in members.items() if is_dict(v) and v.get("required") is True]
        if required or marked:
            node["required"] = list(dict.fromkeys([*required, *marked]))


def _update_bounds(node: Schema) -> None:
    """In draft 4, `exclusiveMinimum` is a flag on `minimum`."""
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)


def _update_format(node: Schema) -> None:
    if node.get("format") not in _FORMATS:
        name = str(node.pop("format", ""))
        if name in _PYDANTIC_UUIDS:
            node.setdefault("pattern", _PYDANTIC_UUIDS[name])
