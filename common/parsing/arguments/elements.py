"""Reads arguments that are nested elements named after their keys, as MiniMax M3 writes them."""

import re
from typing import Any

from ..formats.syntax import Elements
from ..stream.scanner import Reader, Scanner, Sink, markers
from .json_values import MAX_DEPTH, Broken, CutOff, escape
from .raw_values import RawValue
from .schema import STRING, Parameters, allowed_types, member_schemas

_KEY_RUN = re.compile(r"[^\n<>]*")


class ElementReader:
    def __init__(self, scanner: Scanner, notation: Elements, write: Sink) -> None:
        self._scanner = scanner
        self._prefix = notation.prefix
        self._write = write
        self._root: Any = None

    def read(self, parameters: Parameters) -> Reader[None]:
        self._root = parameters.schema
        first = yield from self._tag("<")
        yield from self._children(first, parameters.schema, is_array=False, depth=0)

    def _children(self, key: str, schema: Any, is_array: bool, depth: int) -> Reader[None]:
        """Reads sibling elements. The first one's opening tag, if there is one, held `key`."""
        if depth > MAX_DEPTH:
            raise Broken
        self._write("[" if is_array else "{")
        seen: set[str] = set()
        while key:
            if key in seen and not is_array:
                raise Broken  # One of the two values would be lost.
            self._write(", " if seen else "")
            seen.add(key)
            yield from self._element(key, schema, is_array, depth)
            key = yield from self._tag("<")
        self._write("]" if is_array else "}")

    def _element(self, key: str, parent: Any, is_item: bool, depth: int) -> Reader[None]:
        self._write("" if is_item else f'"{escape(key)}": ')
        declared = member_schemas(parent, self._root, None if is_item else key)
        yield from self._content({"anyOf": declared}, depth, is_text=not (declared or depth))
        closer = yield from self._tag("</")
        # A grammar cannot make a closer repeat a key that the model was free to choose.
        if not closer or (declared and closer != key):
            raise Broken if (yield from self._scanner.peek()) else CutOff

    def _content(self, schema: Any, depth: int, is_text: bool) -> Reader[None]:
        types = allowed_types(schema, self._root)
        key = yield from self._tag("<")
        is_empty = not key and "string" not in types and (yield from self._closer_follows())
        if key or (is_empty and types & {"array", "object"}):
            is_array = "array" in types and ("object" not in types or key == "item")
            yield from self._children(key, schema, is_array, depth + 1)
            return
        value = RawValue(STRING if is_text else types, self._write)
        yield from self._scanner.until(markers(self._prefix), value.add)
        value.close()

    def _closer_follows(self) -> Reader[bool]:
        start = self._scanner.offset
        closer = yield from self._tag("</")
        self._scanner.rewind(start)
        return bool(closer)

    def _tag(self, bracket: str) -> Reader[str]:
        """Consumes a tag that begins with `bracket` and returns its name, or consumes nothing."""
        scanner = self._scanner
        start = scanner.offset
        yield from scanner.skip_blanks()
        if (yield from scanner.accept(self._prefix + bracket)):
            name = yield from scanner.word(_KEY_RUN)
            is_name = name[:1] not in ("", "/") and not name.startswith("invoke name")
            if is_name and (yield from scanner.accept(">")):
                return name
        scanner.rewind(start)
        return ""
