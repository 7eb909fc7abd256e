"""Reads JSON from the stream, and holds what all the value readers share."""

import json
import math
import re
from json.encoder import encode_basestring
from typing import Any

from ..stream.scanner import Markers, Reader, Scanner, Sink, end_of

MAX_DEPTH = 64
_LONGEST_MARKER = 64

_STRING_RUN = re.compile(r'[^"\\\x00-\x1f]*(?:\\[^\x00-\x1f][^"\\\x00-\x1f]*)*')
_SCALAR_RUN = re.compile(r"[-+.0-9eEtrufalsn]*")
_FILLER_RUN = re.compile(r"[-+.0-9eEtrufalsn,: \t\r\n]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Broken(Exception):
    """The call cannot be read any further."""


class CutOff(Broken):
    """The output ended inside the call."""


class JsonFaults:
    """Notes what is wrong with a value.

    A reader carries on after a fault, to the value's closing bracket, so that the next call of a
    list is still found. But once a fault follows a marker, the likelier story is that a quote or a
    bracket was left out and the reader has run into the next call.
    """

    def __init__(self, scanner: Scanner, landmarks: Markers) -> None:
        self.found = False
        self._scanner = scanner
        self._landmarks = landmarks
        self._start = self._checked = scanner.offset

    def note(self) -> None:
        self.found = True
        unchecked = self._scanner.since(max(self._start, self._checked - _LONGEST_MARKER))
        self._checked = self._scanner.offset
        if self._landmarks.find(unchecked):
            raise Broken


def read_string(scanner: Scanner, write: Sink) -> Reader[None]:
    """Copies a string, from just after its opening quote. Raw control characters get escaped."""
    write('"')
    while True:
        buffer, start = scanner.buffer, scanner.position
        scanner.position = end = end_of(_STRING_RUN, buffer, start)
        if end > start:
            write(buffer[start:end])
        ahead = buffer[end : end + 2]
        if not ahead or ahead == "\\":
            if scanner.ended:
                scanner.position = len(buffer)
                raise CutOff
            yield
        elif ahead[0] == '"':
            write(scanner.advance())
            return
        else:
            write(escape(scanner.advance()))


def read_value(scanner: Scanner, write: Sink, faults: JsonFaults) -> Reader[None]:
    """Copies one value. Only its extent is found here: `loads` checks it afterwards."""
    first = yield from scanner.skip_blanks()
    if first == '"':
        scanner.advance()
        yield from read_string(scanner, write)
    elif first in ("{", "["):
        yield from _read_container(scanner, write, faults)
    elif scalar := (yield from scanner.word(_SCALAR_RUN)):
        write(scalar)
    else:
        raise Broken if first else CutOff


def _read_container(scanner: Scanner, write: Sink, faults: JsonFaults) -> Reader[None]:
    depth = 0
    while True:
        buffer, start = scanner.buffer, scanner.position
        scanner.position = end = end_of(_FILLER_RUN, buffer, start)
        if end > start:
            write(buffer[start:end])
        if end == len(buffer):
            if scanner.ended:
                raise CutOff
            yield
            continue
        char = scanner.advance()
        if char == '"':
            yield from read_string(scanner, write)
            continue
        write(char)
        if char in "{[":
            depth += 1
            if depth > MAX_DEPTH:
                faults.note()
        elif char in "}]":
            depth -= 1
            if depth == 0:
                return
        else:
            faults.note()


def escape(text: str) -> str:
    """`text` as the inside of a JSON string."""
    return encode_basestring(text)[1:-1]


def encodable(json_text: str) -> str:
    """Escapes lone surrogates, which decoding can produce and no wire format can carry."""
    return _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", json_text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def loads(text: str) -> Any:
    """Strict JSON, without NaN or Infinity. Raises ValueError and nothing else."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def is_object(text: str) -> bool:
    try:
        return isinstance(loads(text), dict)
    except ValueError:
        return False
