"""A raw value has no quotes, no escapes and no type, so the tool's schema decides what it means."""

from ..stream.scanner import Sink
from .json_values import encodable, escape, loads
from .literals import python_to_json
from .schema import STRING, Types, type_of

_INITIALS = {
    "integer": "+-.0123456789",
    "number": "+-.0123456789",
    "boolean": "tTfF",
    "null": "nN",
    "array": "[(",
    "object": "{",
}


class RawValue:
    """Streams a value as soon as it can only be a string, and otherwise types it at its end."""

    def __init__(self, types: Types, write: Sink) -> None:
        self._types = types
        self._write = write
        self._held: list[str] = []
        self._streaming = False
        self._undecided = "string" in types

    def add(self, text: str) -> None:
        if self._streaming:
            self._write(escape(text))
            return
        self._held.append(text)
        if self._undecided and (initial := text.lstrip()[:1]):
            self._undecided = False
            if not any(initial in _INITIALS[name] for name in self._types - STRING):
                self._streaming = True
                self._write('"' + escape("".join(self._held)))

    def close(self) -> None:
        if self._streaming:
            self._write('"')
        else:
            text = "".join(self._held)
            self._write(_typed_json(text.strip(), self._types) or f'"{escape(text)}"')


def _typed_json(text: str, types: Types) -> str | None:
    """The JSON that a raw value stands for, or None if it stays a string."""
    if "string" not in types and (container := _escaped_container(text, types)):
        return container
    try:
        value = loads(text)
    except ValueError:
        try:
            value = loads(text := python_to_json(text) or "")
        except ValueError:
            return None
    if "string" in types and (isinstance(value, str) or type_of(value) not in types):
        return None
    return text


def _escaped_container(text: str, types: Types) -> str | None:
    """A list or an object that was written as a JSON string, with or without the outer quotes."""
    if not (text.startswith('"') or '\\"' in text):
        return None
    try:
        inner: str = loads(text if text.startswith('"') else f'"{text}"')
        return encodable(inner) if type_of(loads(inner)) in types & {"array", "object"} else None
    except ValueError:
        return None
