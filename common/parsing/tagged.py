"""Reads one raw value of the tagged formats, which has no quotes, no escapes and no type."""

from collections.abc import Callable

from .json_values import CutOff, escape
from .scanner import Reader, Scanner, Sink, markers
from .schema import STRING, Types, typed_json
from .syntax import Tagged, marker_of

_INITIALS = {
    "integer": "+-.0123456789",
    "number": "+-.0123456789",
    "boolean": "tTfF",
    "null": "nN",
    "array": "[(",
    "object": "{",
}


class _Value:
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
            self._write(typed_json(text, self._types) or f'"{escape(text)}"')


def read_raw_value(
    scanner: Scanner, tags: Tagged, types: Types, write: Sink, goes_on: Callable[[], Reader[bool]]
) -> Reader[None]:
    """Reads through the value's closer: the first one after which the call `goes_on`."""
    closer = marker_of(tags.after)
    closers = markers(closer)
    if tags.trims_newline:
        closers = markers(closer, "\n" + closer)
        yield from scanner.accept("\n")
    value = _Value(types, write)
    while found := (yield from scanner.until(closers, value.add)):
        scanner.advance(len(found))
        after = scanner.offset
        is_real = yield from goes_on()
        scanner.rewind(after)
        if is_real:
            value.close()
            return
        value.add(found)
    raise CutOff
