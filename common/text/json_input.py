"""JSON that a caller sent."""

from typing import Any

import msgspec

from ..errors import InvalidRequest
from ..json_types import is_dict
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
    """How many levels of objects and arrays `value` has. It does not recurse."""
    depth = 0
    level: list[Any] = [value]
    # Exact types, as a decoder gives them: this loop sees every value of every request.
    while level := [node for node in level if type(node) in (dict, list)]:
        depth += 1
        level = [child for node in level for child in (node.values() if is_dict(node) else node)]
    return depth
