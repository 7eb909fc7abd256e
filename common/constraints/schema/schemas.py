"""JSON Schema, as far as grammars need to look inside one. llguidance does the rest.

From `standalone` on, the functions here take schemas in the form of `canonical.py`.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from ...errors import InvalidRequest
from ...json_types import is_dict, is_list
from ...parsing.arguments.schema import allowed_types, resolve
from ...text.json_input import decode_json, json_depth

Schema = dict[str, Any]

LARK = "x-lark"
"""Our own keyword, for the one parameter of `text_parameters`: the grammar of that string."""
MAX_NESTING = 64
_MAX_DEPTH = 400
_MAX_BRANCHES = 256

SCHEMA_MAPS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs"})
SUBSCHEMAS = frozenset(
    {"items", "prefixItems", "contains", "unevaluatedItems"}
    | {"additionalProperties", "propertyNames", "unevaluatedProperties"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
)
_UNTYPED_RULES = frozenset({"enum", "const", "not", "if"})
_RULES_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"}
    | {"unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"}
    | {"dependentRequired", "dependentSchemas"},
}


def load(source: str) -> Any:
    try:
        value = decode_json(source)
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"it is not valid JSON: {error}") from None
    check_nesting(value, "it")
    return value


def text_parameters(restriction: Schema) -> Schema:
    """The parameters of a tool that takes one text, since models know only functions."""
    text = {"type": "string"} | restriction
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def check_nesting(value: Any, what: str) -> None:
    if json_depth(value) > MAX_NESTING:
        raise InvalidRequest(f"{what} is nested more than {MAX_NESTING} levels deep")


def as_schema(value: Any) -> Schema:
    if value is False:
        raise InvalidRequest("the schema `false` allows no value")
    if value is True:
        return {}
    if not is_dict(value):
        raise InvalidRequest(f"a JSON Schema must be an object, not {json.dumps(value)[:40]}")
    return dict(value)


def rewrite(schema: Any, edit: Callable[[Schema], Schema]) -> Any:
    """Applies `edit` to a schema and every schema in it, but not to data such as an `enum`."""
    if is_list(schema):
        return [rewrite(item, edit) for item in schema]
    if not is_dict(schema):
        return schema
    result = dict(edit(schema))
    for keyword, value in result.items():
        if keyword in SUBSCHEMAS:
            result[keyword] = rewrite(value, edit)
        elif keyword in SCHEMA_MAPS and is_dict(value):
            result[keyword] = {key: rewrite(item, edit) for key, item in value.items()}
    return result


def standalone(part: Any, root: Schema) -> Schema:
    """A part of `root`, with the definitions that it needs."""
    needed: set[str] = set()
    pending: list[str] = []

    def note(node: Schema) -> Schema:
        if "$ref" in node and (name := node["$ref"].rpartition("/")[2]) not in needed:
            needed.add(name)
            pending.append(name)
        return {keyword: value for keyword, value in node.items() if keyword != "$defs"}

    result = rewrite(as_schema(part), note)
    for name in pending:  # It grows as definitions turn out to need others.
        result.setdefault("$defs", {})[name] = rewrite(root["$defs"][name], note)
    return result


def check_reference_depth(schema: Schema) -> None:
    """llguidance follows references recursively, and a long chain of them ends the process."""
    heights: dict[int, int] = {}

    def height(node: Any, depth: int) -> int:
        if (is_dict(node) or is_list(node)) and id(node) not in heights and depth <= _MAX_DEPTH:
            heights[id(node)] = 0
            for key, child in node.items() if is_dict(node) else enumerate(node):
                target = resolve(schema, child) if key == "$ref" else None
                heights[id(node)] = max(heights[id(node)], 1 + height(target or child, depth + 1))
        if depth + heights.get(id(node), 0) > _MAX_DEPTH:
            raise InvalidRequest(
                f"through $ref, the schema is nested over {_MAX_DEPTH} levels deep"
            )
        return heights.get(id(node), 0)

    height(schema, 0)


def rules_of(branch: Schema) -> set[str]:
    """The keywords that restrict a branch of type string, array or object."""
    return branch.keys() & (_UNTYPED_RULES | _RULES_BY_TYPE[branch["type"]])


def branches(schema: Any, root: Any) -> list[Schema]:
    """A schema as alternatives that each have one type, and no reference or union at the top."""
    found: list[Schema] = []
    for flat in _flatten(schema, root, iter(range(_MAX_BRANCHES))):
        types = allowed_types(flat, root)
        types -= {"integer"} if "number" in types else set()
        found += [{**flat, "type": name} for name in sorted(types)]
    return found


def _flatten(schema: Any, root: Any, budget: Any) -> list[Schema]:
    if schema is False:
        return []
    own = {k: v for k, v in as_schema(schema).items() if k != "$defs"}
    factors = [[part] for part in own.pop("allOf", [])]
    if "$ref" in own:
        factors.append([resolve(root, own.pop("$ref"))])
    if "oneOf" in own:
        types = [name for option in own["oneOf"] for name in allowed_types(option, root)]
        if len(types) != len(set(types)) and not _distinct_constants(own["oneOf"]):
            raise InvalidRequest("oneOf cannot be enforced where its options overlap; use anyOf")
    factors += [own.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in own]

    results = [own]
    for options in factors:
        if next(budget, None) is None or len(results) > _MAX_BRANCHES:
            raise InvalidRequest("the schema's $ref, allOf and anyOf loop, or are too many")
        flat = [item for option in options for item in _flatten(option, root, budget)]
        results = [both for a in results for b in flat if (both := _merge(a, b)) is not None]
    return results


def _distinct_constants(options: list[Any]) -> bool:
    constants = {json.dumps(o["const"]) for o in options if is_dict(o) and "const" in o}
    return len(constants) == len(options)


def _merge(a: Schema, b: Schema) -> Schema | None:
    """What satisfies both, or None if nothing can."""
    merged = a | b
    for key in a.keys() & b.keys():
        if a[key] == b[key]:
            continue
        if key == "type":
            merged[key] = sorted(allowed_types({key: a[key]}, a) & allowed_types({key: b[key]}, b))
            if not merged[key]:
                return None
        elif key == "required":
            merged[key] = list(dict.fromkeys(a[key] + b[key]))
        elif key == "properties":
            shared = {
                name: {"allOf": [a[key][name], b[key][name]]} for name in a[key] if name in b[key]
            }
            merged[key] = a[key] | b[key] | shared
        elif key.startswith(("min", "max")):
            merged[key] = (max if key.startswith("min") else min)(a[key], b[key])
        else:
            raise InvalidRequest(f"two different {key} on one value cannot be enforced together")
    for side in (a, b):
        if "additionalProperties" in side and "properties" in merged:
            own, rest = side.get("properties", {}), side["additionalProperties"]
            merged["properties"] = {
                name: value if name in own else rest is not False and {"allOf": [value, rest]}
                for name, value in merged["properties"].items()
            }
    return merged
