"""Reads one call: its head, then its arguments in the notation that the dialect names."""

import re
from enum import Enum, auto
from typing import Any

from ..arguments.elements import ElementReader
from ..arguments.json_values import Broken, CutOff, JsonFaults, encodable, loads, read_value
from ..arguments.literals import LiteralReader
from ..arguments.spelling import SELF_CLOSED, Fields, SpellingMatcher
from ..arguments.tagged import TaggedReader
from ..arguments.tools import ArgumentWriter, Tools, decode_object
from ..formats.syntax import (
    MISTRAL_ID,
    CallSyntax,
    Elements,
    Envelope,
    GemmaLiterals,
    JsonObject,
    PythonLiterals,
    Tagged,
)
from ..stream.scanner import MAX_WORD, Markers, Reader, Scanner
from ..stream.sink import EventSink

_KIMI_HEADER = re.compile(r"(?:functions\.)?(.+?)(?::\d+)?")
_KIMI_COUNTER = re.compile(r"(?:functions?|(?:tool_?)?call)?[.:_-]?\d*")
_ARGUMENT_KEYS = ("arguments", "parameters")


class CallOutcome(Enum):
    NO_HEAD = auto()  # what follows is not a call
    WHOLE = auto()
    INVALID = auto()  # read to its end, but not usable
    BROKEN = auto()  # its end was not found
    CUT_OFF = auto()


class CallReader:
    """With `offered_only`, nothing but the name marks the call, so an unknown name is text."""

    def __init__(
        self,
        scanner: Scanner,
        output: EventSink,
        dialect: CallSyntax,
        tools: Tools,
        landmarks: Markers,
        offered_only: bool = False,
    ) -> None:
        self._scanner = scanner
        self._output = output
        self._dialect = dialect
        self._tools = tools
        self._landmarks = landmarks
        self._offered_only = offered_only
        self._matcher = SpellingMatcher(scanner, tools)
        self._arguments = ArgumentWriter(output.arguments.append)
        self._write = self._arguments.write
        self._faults = JsonFaults(scanner, landmarks)
        self._name = ""
        self._started = False

    def read(self) -> Reader[CallOutcome]:
        """Starts the call in the output. Ending or failing it is left to the caller."""
        try:
            if isinstance(self._dialect.arguments, Envelope):
                yield from self._envelope(self._dialect.arguments)
            else:
                yield from self._headed()
        except CutOff:
            self._arguments.abandon()
            return CallOutcome.CUT_OFF
        except Broken:
            return CallOutcome.BROKEN if self._name else CallOutcome.NO_HEAD
        is_whole = self._started and not self._faults.found and self._arguments.finish()
        return CallOutcome.WHOLE if is_whole else CallOutcome.INVALID

    def _start(self, name: str, call_id: str | None = None) -> None:
        if not self._offered_only or name in self._tools.parameters:
            self._output.start_call(name, call_id)
            self._arguments.begin(self._tools.parameters_of(name))
            self._started = True
        elif not self._dialect.bare:
            raise Broken
        self._name = name

    def _headed(self) -> Reader[None]:
        head = yield from self._head()
        if head is None or not (SELF_CLOSED in head or (yield from self._arguments_follow())):
            raise Broken
        self._faults = JsonFaults(self._scanner, self._landmarks)
        name = head["name"]
        if (
            "header" in head
            and name not in self._tools.parameters
            and _KIMI_COUNTER.fullmatch(name)
        ):
            # The header is only a counter, so the arguments must tell which tool is meant.
            self._name = name
            yield from self._read_arguments()
            arguments = decode_object(self._arguments.text)
            if arguments is not None and (name := self._tools.only_one_taking(arguments)):
                self._start(name)
            return
        self._start(name, head.get("id"))
        if SELF_CLOSED in head:
            self._write("{}")
        else:
            yield from self._read_arguments()

    def _head(self) -> Reader[Fields | None]:
        spelling = self._dialect.head
        spaced = (yield from self._scanner.peek()).isspace()
        if (head := (yield from self._matcher.match(spelling))) is None:
            return None
        if "header" in head and (parts := _KIMI_HEADER.fullmatch(head["header"])):
            return head | {"name": parts[1], "id": head["header"]}
        if not MISTRAL_ID.fullmatch(head.get("id", "")):
            head.pop("id", None)
        # "Write <tool_call> and </tool_call>" is prose, not a call to `and`.
        closed_by_name = spelling == "{name}" or spelling == "{name}\n"
        if spaced and closed_by_name and not isinstance(self._dialect.arguments, PythonLiterals):
            return head if head["name"] in self._tools.parameters else None
        return head

    def _arguments_follow(self) -> Reader[bool]:
        scanner, notation, tail = self._scanner, self._dialect.arguments, self._dialect.tail
        if isinstance(notation, PythonLiterals):
            return (yield from scanner.peek()) == "("
        if (yield from scanner.skip_blanks()) == "{" or isinstance(notation, Elements):
            return True
        if isinstance(notation, Tagged):
            return (yield from self._tagged_reader(notation).goes_on())
        is_empty = (
            isinstance(notation, JsonObject) and tail and (yield from self._matcher.ahead(tail))
        )
        return bool(is_empty)

    def _read_arguments(self) -> Reader[None]:
        scanner, notation = self._scanner, self._dialect.arguments
        parameters = self._tools.parameters_of(self._name)
        if isinstance(notation, PythonLiterals | GemmaLiterals):
            yield from LiteralReader(scanner, notation, self._write, self._faults).arguments()
        elif (yield from scanner.peek()) == "{":  # Models of the tagged formats write JSON too.
            yield from read_value(scanner, self._write, self._faults)
        elif isinstance(notation, Tagged):
            self._faults.found = not (yield from self._tagged_reader(notation).read(parameters))
        elif isinstance(notation, Elements):
            yield from ElementReader(scanner, notation, self._write).read(parameters)
            if not (yield from self._matcher.ahead(self._dialect.tail)):
                raise Broken
        else:
            self._write("{}")

    def _tagged_reader(self, tags: Tagged) -> TaggedReader:
        return TaggedReader(self._scanner, self._dialect, tags, self._tools, self._write)

    def _envelope(self, envelope: Envelope) -> Reader[None]:
        """Keys come in any order, so arguments seen before the name wait in the output, unsent."""
        if (yield from self._matcher.match(self._dialect.head)) is None:
            raise Broken
        name = call_id = None
        has_arguments = False
        yield from self._expect("{")
        while True:
            key = yield from self._key()
            if envelope.name_key is None and name is None:
                name, key = _checked_name(key), envelope.arguments_key
            if key in (envelope.arguments_key, *_ARGUMENT_KEYS) and not has_arguments:
                if name:
                    self._start(name, call_id)
                has_arguments = True
                yield from self._enveloped_arguments()
            elif key in (envelope.name_key, "name") and name is None:
                name = _checked_name((yield from self._decoded()))
            elif self._offered_only and not self._name and key not in ("type", "id"):
                raise Broken  # an answer in JSON that happens to have a name
            else:
                value = yield from self._decoded()
                if key == "id" and isinstance(value, str) and MISTRAL_ID.fullmatch(value):
                    call_id = value
            if (yield from self._expect(",", "}")) == "}":
                break
        if name is None:
            raise Broken
        if not self._name:
            self._start(name, call_id)
        if not has_arguments:
            self._write("{}")

    def _enveloped_arguments(self) -> Reader[None]:
        if (yield from self._scanner.skip_blanks()) == "{":
            yield from read_value(self._scanner, self._write, self._faults)
            return
        value = yield from self._decoded()
        if value is None or isinstance(value, str):
            self._write(encodable((value or "").strip() or "{}"))

    def _key(self) -> Reader[str]:
        if (yield from self._scanner.skip_blanks()) != '"':
            raise Broken
        key = yield from self._decoded()
        yield from self._expect(":")
        return key

    def _decoded(self) -> Reader[Any]:
        parts: list[str] = []
        yield from read_value(self._scanner, parts.append, self._faults)
        try:
            return loads("".join(parts))
        except ValueError:
            raise Broken from None

    def _expect(self, *options: str) -> Reader[str]:
        char = yield from self._scanner.skip_blanks()
        if char in options:
            return self._scanner.advance()
        raise CutOff if not char and self._name else Broken


def _checked_name(name: Any) -> str:
    if isinstance(name, str) and 0 < len(name) <= MAX_WORD and name.isprintable():
        return name
    raise Broken
