"""Reads one call: its head, then its arguments in the notation that the dialect names."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from ..json_types import is_dict
from .json_values import Broken, CutOff, Faults, encodable, escape, is_object, loads, read_value
from .literals import LiteralReader
from .scanner import MAX_WORD, Markers, Reader, Scanner
from .schema import ANY, STRING, parameter_types
from .sink import EventSink
from .syntax import CallSyntax, Envelope, Json, Python, Tagged, marker_of, pieces
from .tagged import read_raw_value

_NAME_RUN = re.compile(r"[\w.:/-]*")
_NAME = re.compile(r"\w[\w.:/-]*")
_KEY_RUNS = {end: re.compile(f"[^\\n<{end}]*") for end in '<>"'}
_KIMI_HEADER = re.compile(r"(?:functions\.)?(.+?)(?::\d+)?")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_ARGUMENT_KEYS = ("arguments", "parameters")


class Tools:
    """The tools on offer."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        functions = [tool.get("function", tool) for tool in tools]
        self.parameters: dict[str, Any] = {
            function["name"]: function.get("parameters")
            for function in functions
            if is_dict(function) and isinstance(function.get("name"), str)
        }
        # A name with a space, say, cannot be told from prose, except by knowing it.
        odd = (name for name in self.parameters if name and not _NAME.fullmatch(name))
        self.odd_names = sorted(odd, key=len, reverse=True)


class Verdict(Enum):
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
        self._write = output.arguments.append
        self._faults = Faults(scanner, landmarks)
        self._name = ""
        self._started = False

    def read(self) -> Reader[Verdict]:
        """Starts the call in the output. Ending or failing it is left to the caller."""
        try:
            if isinstance(self._dialect.arguments, Envelope):
                yield from self._envelope(self._dialect.arguments)
            else:
                yield from self._headed()
        except CutOff:
            return Verdict.CUT_OFF
        except Broken:
            if self._name:
                return Verdict.BROKEN
            self._output.arguments.clear()
            return Verdict.NO_HEAD
        if self._started and not self._faults.found and is_object("".join(self._output.arguments)):
            return Verdict.WHOLE
        return Verdict.INVALID

    def _start(self, name: str, call_id: str | None = None) -> None:
        if not self._offered_only or name in self._tools.parameters:
            self._output.start_call(name, call_id)
            self._started = True
        elif not self._dialect.bare:
            raise Broken
        self._name = name

    def _headed(self) -> Reader[None]:
        scanner, notation = self._scanner, self._dialect.arguments
        head = yield from self._head()
        if head is None or not (yield from self._arguments_follow()):
            raise Broken
        self._start(head["name"], head.get("id"))
        self._faults = Faults(scanner, self._landmarks)
        if isinstance(notation, Tagged):
            yield from self._parameters(notation)
        elif not isinstance(notation, Json | Envelope):
            yield from LiteralReader(scanner, notation, self._write, self._faults).arguments()
        elif (yield from scanner.peek()) == "{":
            yield from read_value(scanner, self._write, self._faults)
        else:
            self._write("{}")

    def _head(self) -> Reader[dict[str, str] | None]:
        spelling = self._dialect.head
        spaced = (yield from self._scanner.peek()).isspace()
        if (head := (yield from self._match(spelling))) is None:
            return None
        if "header" in head and (parts := _KIMI_HEADER.fullmatch(head["header"])):
            return {"name": parts[1], "id": head["header"]}
        if not _MISTRAL_ID.fullmatch(head.get("id", "")):
            head.pop("id", None)
        # "Write <tool_call> and </tool_call>" is prose, not a call to `and`.
        closed_by_name = spelling.startswith("{name}") and isinstance(
            self._dialect.arguments, Tagged
        )
        if spaced and closed_by_name and head["name"] not in self._tools.parameters:
            return None
        return head

    def _match(self, spelling: str) -> Reader[dict[str, str] | None]:
        """Consumes a spelling and returns its placeholders' values, or None part of the way in."""
        scanner, parts = self._scanner, pieces(spelling)
        values: dict[str, str] = {}
        for index, part in enumerate(parts):
            yield from scanner.skip_blanks()
            if part == "{key}":
                value = (yield from scanner.word(_KEY_RUNS[parts[index + 1][0]])).rstrip()
            elif part.startswith("{"):
                value = yield from self._identifier()
            else:
                value = yield from scanner.accept(part)
            if not value:
                return None
            values[part.strip("{}")] = value
        return values

    def _identifier(self) -> Reader[str]:
        if odd_name := (yield from self._scanner.accept(*self._tools.odd_names)):
            return odd_name
        word = yield from self._scanner.word(_NAME_RUN)
        return word if _NAME.fullmatch(word) else ""

    def _ahead(self, spelling: str) -> Reader[bool]:
        start = self._scanner.offset
        found = yield from self._match(spelling)
        self._scanner.rewind(start)
        return found is not None

    def _arguments_follow(self) -> Reader[bool]:
        notation, tail = self._dialect.arguments, self._dialect.tail
        if isinstance(notation, Tagged):
            return (yield from self._goes_on(notation))
        if isinstance(notation, Python):
            return (yield from self._scanner.peek()) == "("
        if (yield from self._scanner.skip_blanks()) == "{":
            return True
        if isinstance(notation, Json) and tail:
            return (yield from self._ahead(tail))
        return False

    def _parameters(self, tags: Tagged) -> Reader[None]:
        scanner, schema = self._scanner, self._tools.parameters.get(self._name)
        separator = "{"
        while True:
            start = scanner.offset
            if (parameter := (yield from self._match(tags.before))) is None:
                scanner.rewind(start)
                break
            key = parameter["key"]
            if "string" in parameter:
                types = STRING if parameter["string"] == "true" else ANY - STRING
            else:
                types = parameter_types(schema, key)
            self._write(f'{separator}"{escape(key)}": ')
            separator = ", "
            yield from read_raw_value(
                scanner, tags, types, self._write, lambda: self._goes_on(tags)
            )
        self._write("{}" if separator == "{" else "}")

    def _goes_on(self, tags: Tagged) -> Reader[bool]:
        """Whether another parameter or the end of the call comes next."""
        scanner, dialect = self._scanner, self._dialect
        if (yield from self._ahead(tags.before)) or (yield from self._ahead(dialect.tail)):
            return True
        # The model left out the tail: believe that only before another call or the very end.
        start = scanner.offset
        closed = bool(dialect.close) and (yield from self._ahead(dialect.close))
        if closed:
            yield from self._match(dialect.close)
        if not (yield from scanner.skip_blanks()):
            ends = closed
        else:
            reopens = closed or not marker_of(dialect.head)
            head = yield from self._match((dialect.open if reopens else "") + dialect.head)
            ends = head is not None and head["name"] in self._tools.parameters
        scanner.rewind(start)
        return ends

    def _envelope(self, envelope: Envelope) -> Reader[None]:
        """Keys come in any order, so arguments seen before the name wait in the output, unsent."""
        name = call_id = None
        has_arguments = False
        yield from self._expect("{")
        while True:
            key = yield from self._key()
            if envelope.name_key is None and name is None:
                name, key = _checked_name(key), envelope.arguments_key
            if key in _ARGUMENT_KEYS and not has_arguments:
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
                if key == "id" and isinstance(value, str) and _MISTRAL_ID.fullmatch(value):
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
