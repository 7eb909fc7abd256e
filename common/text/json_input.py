"""JSON that a caller sent."""

from typing import Any

import msgspec

from ..errors import InvalidRequest
from ..limits import Limits


def read_json(text: str | bytes, field: str, limits: Limits, kind: Any = Any) -> Any:
    """`text` as the type `kind`. A refusal names `field`."""
    try:
        value = msgspec.json.decode(text)
        limits.check("max_json_depth", json_depth(value), f"levels of nesting in {field}")
        return msgspec.convert(value, kind, str_keys=True)
    except RecursionError:
        raise InvalidRequest(
            f"{field} is nested far beyond the limit of {limits.max_json_depth} (max_json_depth)"
        ) from None
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{field} has the wrong form: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"{field} is not valid JSON: {error}") from None


def json_depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        depth += 1
        level = [
            child for node in level for child in (node.values() if isinstance(node, dict) else node)
        ]
    return depth
