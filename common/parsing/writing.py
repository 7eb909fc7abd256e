"""Writes calls as a model would: for the past turns that a chat template cannot write itself."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..json_types import is_dict, is_list
from .arguments.schema import type_of
from .formats.syntax import (
    CDATA_CLOSE,
    CDATA_OPEN,
    CallSyntax,
    Elements,
    Envelope,
    GemmaLiterals,
    JsonObject,
    PythonLiterals,
    Tagged,
)

Call = tuple[str, Mapping[str, Any]]


def write_calls(dialect: CallSyntax, calls: Sequence[Call], ids: Sequence[str] = ()) -> str:
    """`ids` are for the dialects that show them. Left out, the calls are numbered."""
    bodies = [
        _write_call(dialect, name, arguments, index, ids[index] if ids else "")
        for index, (name, arguments) in enumerate(calls)
    ]
    if dialect.between is not None:
        return dialect.open + dialect.between.join(bodies) + dialect.close
    return dialect.joiner.join(
        dialect.address.format(name=name) + dialect.open + body + dialect.close
        for (name, _), body in zip(calls, bodies, strict=True)
    )


def _write_call(
    dialect: CallSyntax, name: str, arguments: Mapping[str, Any], index: int, call_id: str
) -> str:
    head = dialect.head.format(
        name=name,
        id=call_id or f"call{index:05}",
        header=call_id or f"functions.{name}:{index}",
        counter=index + 1,
    )
    match dialect.arguments:
        case Envelope(name_key=None):
            body = _json({name: arguments})
        case Envelope(name_key, arguments_key, counter_key):
            counter = {counter_key: str(index)} if counter_key else {}
            body = _json({**counter, name_key: name, arguments_key: arguments})
        case JsonObject():
            body = _json(arguments)
        case PythonLiterals(json_spelling):
            spell = _json if json_spelling else repr
            body = f"({', '.join(f'{key}={spell(value)}' for key, value in arguments.items())})"
        case GemmaLiterals(quote):
            body = _gemma(dict(arguments), quote)
        case Elements(prefix):
            body = _elements(dict(arguments), prefix)
        case Tagged() as tags:
            body = "".join(_tagged(tags, key, value) for key, value in arguments.items())
    return head + body + dialect.tail


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tagged(tags: Tagged, key: str, value: Any) -> str:
    is_text = isinstance(value, str)
    text = value if is_text else _json(value)
    if tags.trims_newline and not tags.before.endswith("\n") and text != text.strip("\n"):
        text = f"\n{text}\n"
    if tags.allows_cdata and is_text and CDATA_CLOSE not in text and any(c in text for c in "<&\n"):
        text = CDATA_OPEN + text + CDATA_CLOSE
    kind = type_of(value).replace("integer", "number")
    return tags.before.format(key=key, string=_json(is_text), type=kind) + text + tags.after


def _gemma(value: Any, quote: str) -> str:
    if is_list(value):
        return f"[{','.join(_gemma(item, quote) for item in value)}]"
    if is_dict(value):
        return "{" + ",".join(f"{key}:{_gemma(item, quote)}" for key, item in value.items()) + "}"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _elements(value: Any, prefix: str) -> str:
    if is_dict(value):
        members = list(value.items())
    elif is_list(value):
        members = [("item", item) for item in value]
    else:
        return value if isinstance(value, str) else _json(value)
    return "".join(f"{prefix}<{k}>{_elements(item, prefix)}{prefix}</{k}>" for k, item in members)
