"""JSON that a caller sent."""

import re
from typing import Any

import msgspec

from ..errors import InvalidRequest
from ..json_types import is_dict
from ..limits import Limits

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def decode_json(text: str | bytes) -> Any:
    """Half a surrogate pair, which JavaScript's `slice` leaves of an emoji, becomes U+FFFD."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        data = text.encode() if isinstance(text, str) else text
        # With escaped backslashes spelled another way, every backslash left begins an escape.
        mended, num_halves = _HALF_PAIR.subn(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"))
        if not num_halves:
            raise
        return msgspec.json.decode(mended)


def read_json(text: str | bytes, field: str, limits: Limits, kind: Any = Any) -> Any:
    """`text` as the type `kind`. A refusal names `field`."""
    try:
        value = decode_json(text)
        limits.check("max_json_depth", json_depth(value), f"levels of nesting in {field}")
        return msgspec.convert(value, kind, str_keys=True)
    except RecursionError:
        raise InvalidRequest(
            f"{field} is nested far beyond the limit of {limits.max_json_depth} (max_json_depth)"
        ) from None
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{field} has the wrong form ({error})") from None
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
