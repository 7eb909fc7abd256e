"""A string's schema as a terminal, for notations whose strings have no quotes or escapes."""

from ...errors import InvalidRequest
from ..schema.schemas import LARK, Schema
from . import lexemes
from .lark_input import to_gbnf
from .writer import Expr, LarkWriter, quoted, regex

# Each admits the usual spellings of its format, and nothing outside it.
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00"
_DATE = rf"(?:\d{{4}}-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_PART = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": rf"[a-z][a-z0-9+.-]*:{_URI_PART}(?:#{_URI_PART})?",
}
KEYWORDS = frozenset({"enum", "const", "minLength", "maxLength", "pattern", "format"})


def restrictions(schema: Schema) -> list[str]:
    """Terminals that a string must all match."""
    found: list[str] = []
    if "enum" in schema:
        if not (texts := [quoted(value) for value in schema["enum"] if isinstance(value, str)]):
            raise InvalidRequest("the enum of a string has no string in it")
        found.append(f"({' | '.join(texts)})")
    if "const" in schema:
        found.append(quoted(schema["const"]))
    if "minLength" in schema or "maxLength" in schema:
        high = int(schema["maxLength"]) if "maxLength" in schema else ""
        found.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{high}}})/")
    if pattern := schema.get("pattern"):
        found.append(regex(_searching(pattern), "dw"))
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise InvalidRequest(f"format {schema['format']!r} cannot be enforced; use a pattern")
        found.append(regex(_FORMATS[schema["format"]], "dw"))
    return found


def raw_string(grammar: LarkWriter, schema: Schema, closer: str, padding: str = "") -> Expr:
    """A string that fits `schema`, then `padding` and `closer`."""
    text = grammar.text([closer])
    found = restrictions(schema)
    if LARK in schema:
        value = lexemes.translate(grammar, to_gbnf(schema[LARK]))
        if not value.is_terminal:  # It is recursive, and only `translate` knows where it can end.
            return lexemes.translate(grammar, to_gbnf(schema[LARK], then=padding + closer))
        found.append(value)
    if found:
        return grammar.through(grammar.terminal(" & ".join([*found, text])), padding + closer)
    return grammar.through(text, closer)


def _searching(pattern: str) -> str:
    """JSON Schema's patterns match anywhere in the string, unless anchored."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    inner = pattern.removeprefix("^")
    if inner.endswith("$") and not inner.endswith("\\$"):
        return f"{before}(?:{inner[:-1]})"
    return f"{before}(?:{inner})(?s:.*)"
