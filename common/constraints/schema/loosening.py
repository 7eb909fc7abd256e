"""Loosens a canonical schema until a grammar can enforce it.

Each edit keeps or widens the values that a schema allows. Where one widens them, the finished
output is validated against the whole schema.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...json_types import is_dict
from ...parsing.arguments.schema import resolve
from .patterns import check_repeats, is_regular, without_assertions
from .schemas import Schema, rewrite
from .unique import unique_constants

Edit = Callable[[Schema], Schema]

_NEVER_ENFORCED = frozenset(
    {"not", "if", "then", "else", "dependentRequired", "dependentSchemas", "propertyNames"}
    | {"contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"}
)
_IN_PLACE = frozenset({"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"})
_UUID = "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"


def restate(schema: Schema) -> Schema:
    """The same values, with keywords that llguidance lacks put in terms of those that it has."""

    def edit(original: Schema) -> Schema:
        node = dict(original)
        if node.get("not") in ({}, True):  # This is how zod writes "no value".
            return {"allOf": [False]}
        if "unevaluatedProperties" in node and not _IN_PLACE & node.keys():
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        return _restate_names(node, schema) if "propertyNames" in node else node

    return rewrite(schema, edit)


def _restate_names(node: Schema, root: Schema) -> Schema:
    names = node["propertyNames"]
    if is_dict(names) and names.keys() == {"$ref"}:
        names = resolve(root, names["$ref"])
    if not is_dict(names) or names.get("type", "string") != "string":
        return node
    rules = {keyword: value for keyword, value in names.items() if keyword != "type"}
    rest = _without({"propertyNames"}, node)
    if not rules:
        return rest
    if node.get("properties") or node.get("patternProperties"):
        return node
    value = node.get("additionalProperties", True)
    rest["additionalProperties"] = False
    if rules.keys() == {"enum"}:
        return rest | {"properties": {key: value for key in rules["enum"] if isinstance(key, str)}}
    if rules.keys() <= {"minLength", "maxLength"}:
        pattern = rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    else:
        pattern = _UUID if rules == {"format": "uuid"} else rules.get("pattern")
    if pattern is None:
        return node
    unsaid = {"propertyNames": names} if "pattern" in rules and len(rules) > 1 else {}
    return rest | {"patternProperties": {pattern: value}} | unsaid


def tightest(schema: Schema, compiles: Callable[[Schema], bool]) -> Schema | None:
    """The schema with the fewest edits that compiles, or None if not even its outline does."""
    schema = rewrite(schema, partial(_drop_unenforceable, root=schema))
    verdicts: dict[str, bool] = {}

    def edited(edits: Sequence[Edit]) -> Schema | None:
        result = schema
        for edit in edits:
            result = rewrite(result, edit)
        if (key := json.dumps(result)) not in verdicts:
            verdicts[key] = compiles(result)
        return result if verdicts[key] else None

    for count in range(len(_EDITS) + 1):
        needed = list(_EDITS[:count])
        if edited(needed) is not None:
            for edit in needed[:-1]:  # The last one helped. Those before it may not be needed.
                if edited(fewer := [other for other in needed if other is not edit]) is not None:
                    needed = fewer
            return edited(needed)
    return next(filter(compiles, (outline(schema), _only({"type"}, schema))), None)


def outline(schema: Any) -> Schema:
    """An object's keys, with any values."""
    properties = schema.get("properties") if is_dict(schema) else None
    if not is_dict(properties):
        return {"type": "object"}
    return {"type": "object", "properties": dict.fromkeys(properties, True)}


def _drop_unenforceable(original: Schema, root: Schema) -> Schema:
    node = _without(_NEVER_ENFORCED, original)
    if "uniqueItems" in node and unique_constants(node, root) is None:
        del node["uniqueItems"]
    for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
        check_repeats(pattern)
    if "pattern" in node and not is_regular(node["pattern"]):
        looser = without_assertions(node.pop("pattern"))
        node |= {"pattern": looser} if is_regular(looser) else {}
    return node


def _without(keywords: frozenset[str] | set[str], node: Schema) -> Schema:
    return {keyword: value for keyword, value in node.items() if keyword not in keywords}


def _only(keywords: set[str], node: Schema) -> Schema:
    return {keyword: value for keyword, value in node.items() if keyword in keywords}


def _any_for_one(node: Schema) -> Schema:
    if "oneOf" in node and "anyOf" in node:
        return _without({"oneOf"}, node)
    return {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in node.items()}


def _any_keys(node: Schema) -> Schema:
    if not (patterns := node.get("patternProperties")):
        return _without({"patternProperties"}, node)
    values = [*patterns.values(), node.get("additionalProperties", True)]
    return _without({"patternProperties"}, node) | {"additionalProperties": {"anyOf": values}}


def _any_positions(node: Schema) -> Schema:
    if "prefixItems" not in node:
        return node
    values = [*node["prefixItems"], node.get("items", True)]
    return _without({"prefixItems"}, node) | {"items": {"anyOf": values}}


def _no_intersections(node: Schema) -> Schema:
    """Keeps one of the parts that a value must fit at once."""
    if "properties" in node:
        return _without(_IN_PLACE, node)
    for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
        if keyword in node:
            part = node[keyword][:1] if keyword == "allOf" else node[keyword]
            return {keyword: part} | _only({"type", "$defs"}, node)
    return node


# What llguidance, or a model's call syntax, enforces in some schemas and not in others.
_EDITS: tuple[Edit, ...] = (
    _any_for_one,
    partial(_without, {"minProperties", "maxProperties"}),
    partial(_without, {"uniqueItems"}),
    _any_keys,
    _any_positions,
    partial(_without, {"multipleOf"}),
    partial(_without, {"maxLength", "maxItems"}),
    partial(_without, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}),
    partial(_without, {"format"}),
    partial(_without, {"pattern"}),
    _no_intersections,
    partial(_without, {"enum", "minLength", "minItems"}),
)
