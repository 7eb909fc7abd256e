"""Reads arguments that are tags around raw values, such as `<parameter=town>Oslo</parameter>`.

Nothing in a value is escaped. A closer therefore ends a value only if the call goes on after it,
and a value whose closer the model left out ends only where no other reading is plain.
"""

from ..formats.syntax import CDATA_CLOSE, CDATA_OPEN, CallSyntax, Tagged, marker_of, pieces
from ..stream.scanner import Reader, Scanner, Sink, markers
from .json_values import Broken, CutOff, escape
from .raw_values import RawValue
from .schema import ANY, STRING, Parameters, Types
from .spelling import Fields, SpellingMatcher, without_attributes
from .tools import Tools


class TaggedReader:
    def __init__(
        self, scanner: Scanner, dialect: CallSyntax, tags: Tagged, tools: Tools, write: Sink
    ) -> None:
        self._scanner = scanner
        self._dialect = dialect
        self._tags = tags
        self._tools = tools
        self._write = write
        self._matcher = SpellingMatcher(scanner, tools)
        self._parameters = Parameters(None)
        self._keys: list[str] = []
        self._keys_in_values: set[str] = set()
        self._was_repaired = False
        self._value_passed_tail = False

    def read(self, parameters: Parameters) -> Reader[bool]:
        """Returns False if a closer seems to be missing, and the values are not to be trusted."""
        self._parameters = parameters
        while (fields := (yield from self._opener())) is not None:
            self._write(f'{", " if self._keys else "{"}"{escape(fields["key"])}": ')
            self._keys.append(fields["key"])
            types = self._types(fields, is_quoted=(yield from self._scanner.peek()) == '"')
            yield from self._value(RawValue(types, self._write))
        self._write("}" if self._keys else "{}")
        swallowed = self._keys_in_values.difference(self._keys) & parameters.required
        return not swallowed and not (self._was_repaired and len(set(self._keys)) < len(self._keys))

    def goes_on(self) -> Reader[bool]:
        """Whether another parameter or the end of the call comes next."""
        scanner, dialect = self._scanner, self._dialect
        start = scanner.offset
        found = yield from self._opener()
        for piece in pieces(dialect.tail):
            found = found or (yield from self._matcher.ahead(piece))
        # If the model left out the tail, believe that only before another call or the very end.
        goes_on = bool(found) or (yield from self._call_is_over(has_tail=False))
        scanner.rewind(start)
        return goes_on

    def _opener(self) -> Reader[Fields | None]:
        for spelling in (self._tags.before, *self._tags.variants):
            if (fields := (yield from self._matcher.match(spelling))) is not None:
                return fields
        return None

    def _types(self, fields: Fields, is_quoted: bool) -> Types:
        """What the tag says of its value's type holds, unless the schema rules that out."""
        allowed = self._parameters.types_of(fields["key"])
        if (word := fields.get("string") or fields.get("type")) is None:
            return allowed
        stated = STRING if word in ("true", "string") else ANY - STRING
        is_possible = stated & allowed or fields["key"] not in self._parameters.declared
        return stated if is_possible or (is_quoted and stated != STRING) else allowed

    def _value(self, value: RawValue) -> Reader[None]:
        scanner, tags = self._scanner, self._tags
        closer = marker_of(tags.after)
        stops = [closer, without_attributes(marker_of(tags.before)), marker_of(self._dialect.tail)]
        stops += [f"\n{stop}" for stop in stops if tags.trims_newline or stop != closer]
        if tags.trims_newline:
            yield from scanner.accept("\n")
        if tags.allows_cdata and (yield from scanner.accept(CDATA_OPEN)):
            yield from scanner.until(markers(CDATA_CLOSE), value.add)
            yield from scanner.accept(CDATA_CLOSE)
        self._value_passed_tail = False
        while found := (yield from scanner.until(markers(*stops), value.add)):
            start = scanner.offset
            if found.lstrip("\n") == closer:
                scanner.advance(len(found))
                ends = yield from self.goes_on()
            else:
                ends = yield from self._ends_unclosed(found)
                scanner.rewind(start if ends else start + len(found))
                self._was_repaired |= ends
            if ends:
                value.close()
                return
            value.add(found)
        raise CutOff

    def _ends_unclosed(self, found: str) -> Reader[bool]:
        """Whether the opener or the tail that is `found` inside a value is the call's own."""
        scanner, matcher = self._scanner, self._matcher
        start = scanner.offset
        is_in_place = found.startswith("\n") or not self._tags.trims_newline
        if (fields := (yield from self._opener())) is not None:
            if self._value_passed_tail:
                scanner.rewind(start + len(found))
                raise Broken  # The value has run on into the next call.
            key = fields["key"]
            self._keys_in_values.add(key)
            return is_in_place and key in self._parameters.declared and key not in self._keys
        is_unbalanced = is_in_place and not self._keys_in_values
        if is_unbalanced and (yield from matcher.match(self._dialect.tail)) is not None:
            self._value_passed_tail = True
            return (yield from self._call_is_over(has_tail=True))
        return False

    def _call_is_over(self, has_tail: bool) -> Reader[bool]:
        """Whether the section's closer and the end of the output come next, or another call."""
        dialect, matcher = self._dialect, self._matcher
        closed = bool(dialect.close) and (yield from matcher.match(dialect.close)) is not None
        if not (yield from self._scanner.skip_blanks()):
            return closed or (has_tail and self._scanner.finish_reason == "stop")
        reopens = closed or not marker_of(dialect.head) or not dialect.close
        head = yield from matcher.match((dialect.open if reopens else "") + dialect.head)
        return head is not None and head["name"] in self._tools.parameters
