"""Reads text with sections of calls in it: the answer, or reasoning that may end in a call."""

from dataclasses import dataclass
from functools import lru_cache

from ..arguments.tools import Tools
from ..formats.syntax import CallSyntax, marker_of, pieces
from ..stream.events import CallEnd, Event
from ..stream.scanner import Markers, Reader, Scanner, markers
from ..stream.sink import EventSink
from .call_reader import CallOutcome, CallReader

_END_OF_INLINE_CODE = markers("`", "\n")


class Openers:
    """The markers that may begin a call."""

    def __init__(self, dialects: tuple[CallSyntax, ...]) -> None:
        self.dialects = dialects
        marked = [dialect for dialect in dialects if not dialect.bare]
        usual = [d.open for d in marked] + [d.head for d in marked if d.open_optional]
        self.usual = _markers_in(usual)
        # After a bad call, the rest of its section is still worth reading.
        self.after_failure = _markers_in(usual + [d.head for d in marked if "<" in d.head])
        ends = [piece for d in marked for piece in pieces(d.tail + d.close) if "<" in piece]
        self.landmarks = markers(*self.after_failure, *ends)
        self.has_own_fence = any("```" in dialect.head for dialect in dialects)


def _markers_in(spellings: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(marker_of, spellings))))


openers_of = lru_cache(maxsize=128)(Openers)


@dataclass(frozen=True, slots=True)
class LastThought:
    """Calls that end the reasoning. They are the model's move only if no answer follows."""

    text: str
    events: list[Event]


class AnswerReader:
    def __init__(self, scanner: Scanner, output: EventSink, openers: Openers, tools: Tools) -> None:
        self._scanner = scanner
        self._output = output
        self._openers = openers
        self._tools = tools
        self._in_bad_section = False
        self._quoted_until = 0  # a call that ends by here lies inside a failed call's string

    def answer(self, openers: tuple[str, ...], closers: tuple[str, ...]) -> Reader[None]:
        """Any of `openers` at the start, and of `closers` at the end, are dropped."""
        scanner, output = self._scanner, self._output
        while True:
            start = scanner.offset
            yield from scanner.skip_blanks()
            self._write(scanner.since(start))
            if not (yield from scanner.accept(*openers)):
                break
            output.content.frame()
        yield from self._bare_section()

        while marker := (yield from scanner.prose(self._stops(closers), self._write)):
            output.code.catch_up()
            if self._in_bad_section and self._openers.has_own_fence:
                output.code.close()  # What looks like an open fence is the rest of the bad call.
            if marker in closers:
                is_markup = yield from self._wrapper_end(marker, closers)
            elif output.code.delimiter:
                is_markup = yield from self._section_in_code()
            else:
                is_markup = yield from self._any_section()
            if not is_markup:
                self._write(scanner.advance())

    def reasoning(self) -> Reader[LastThought | None]:
        """Passes on all the reasoning, except the calls that it ends with."""
        scanner, write = self._scanner, self._output.reasoning.write
        while (yield from scanner.prose(self._stops(), write)):
            start = scanner.offset
            events = yield from self._try_sections()
            if events and not (yield from scanner.peek()):
                return LastThought(scanner.since(start), events)
            write(scanner.since(start) or scanner.advance())
        return None

    def _write(self, text: str) -> None:
        self._output.code.add(text)
        self._output.content.write(text)

    def _try_sections(self) -> Reader[list[Event]]:
        """Consumes a run of sections without reporting it. Returns its events if it has a call."""
        trial = EventSink()
        reader = AnswerReader(self._scanner, trial, self._openers, self._tools)
        reader._quoted_until = self._quoted_until
        while (yield from reader._any_section()):
            yield from self._scanner.skip_blanks()
        self._quoted_until = reader._quoted_until
        return trial.events if any(isinstance(e, CallEnd) for e in trial.events) else []

    def _section_in_code(self) -> Reader[bool]:
        """A call in code is an example, unless the model merely forgot to close earlier code."""
        scanner, code = self._scanner, self._output.code
        start, quoted_until = scanner.offset, self._quoted_until
        has_call = bool((yield from self._try_sections()))
        text = scanner.since(start)
        if has_call and code.is_unrelated and (yield from self._code_stays_open(text)):
            scanner.rewind(start)
            self._quoted_until = quoted_until
            code.close()
            return (yield from self._any_section())
        text = text.rstrip()
        scanner.rewind(start + len(text))
        if has_call:
            code.add_example()  # Backticks and line breaks in its values say nothing of the code.
            self._output.content.write(text)
        else:
            self._write(text)
        return bool(text)

    def _code_stays_open(self, section: str) -> Reader[bool]:
        scanner = self._scanner
        if not (yield from scanner.peek()):
            return scanner.finish_reason != "length"
        if self._output.code.is_fence:
            return False
        if "\n" in section[len(section.rstrip()) :]:
            return True
        return (yield from scanner.until(_END_OF_INLINE_CODE, len)) != "`"

    def _stops(self, closers: tuple[str, ...] = ()) -> Markers:
        openers = self._openers
        return markers(
            *(openers.after_failure if self._in_bad_section else openers.usual), *closers
        )

    def _wrapper_end(self, closer: str, closers: tuple[str, ...]) -> Reader[bool]:
        """The wrapper's closer is framing only if nothing but calls or framing can follow it."""
        scanner = self._scanner
        start = scanner.offset
        scanner.advance(len(closer))
        is_last = not (yield from scanner.skip_blanks())
        others = (other for other in closers if other != closer)
        is_last = is_last or bool((yield from scanner.accept(*self._openers.usual, *others)))
        scanner.rewind(start + len(closer) if is_last else start)
        if is_last:
            self._output.content.frame()
        return is_last

    def _bare_section(self) -> Reader[None]:
        for dialect in self._openers.dialects:
            if dialect.bare and (yield from self._section(dialect, dialect.open, True)):
                return

    def _any_section(self) -> Reader[bool]:
        marked = [dialect for dialect in self._openers.dialects if not dialect.bare]
        for dialect in marked:
            if (yield from self._section(dialect, dialect.open, offered_only=False)):
                return True
        for dialect in marked:
            can_resume = dialect.open_optional or (self._in_bad_section and "<" in dialect.head)
            if (
                can_resume
                and marker_of(dialect.head)
                and (yield from self._section(dialect, "", True))
            ):
                return True
        return False

    def _section(self, dialect: CallSyntax, opener: str, offered_only: bool) -> Reader[bool]:
        """Reads the calls of one section, or consumes nothing if no call starts here."""
        scanner = self._scanner
        start = scanner.offset
        for index, piece in enumerate(pieces(opener)):
            yield from scanner.skip_blanks()
            is_optional = index > 0 and piece == "["  # A model may leave out a list's brackets.
            if not (yield from scanner.accept(piece)) and not is_optional:
                scanner.rewind(start)
                return False
            if index == 0 and piece.endswith((">", "]")):
                yield from self._skip(piece)  # The model may write the opener twice.
        goes_on = yield from self._call(dialect, start, offered_only)
        if goes_on is None:
            self._in_bad_section |= bool(opener) and dialect.between is not None
            return False
        while goes_on:
            start = scanner.offset
            yield from self._framing(dialect.between or "")
            goes_on = yield from self._call(dialect, start, offered_only)
            if goes_on is None and not (yield from self._needless_separator(dialect)):
                self._in_bad_section = True
        return True

    def _needless_separator(self, dialect: CallSyntax) -> Reader[bool]:
        """Consumes a separator after the last call, and the section's closer with it."""
        scanner = self._scanner
        start = scanner.offset
        if (yield from self._framing(dialect.between or "")) and (
            (yield from self._framing(dialect.close)) or not (yield from scanner.skip_blanks())
        ):
            return True
        scanner.rewind(start)
        return False

    def _skip(self, marker: str) -> Reader[None]:
        start = self._scanner.offset
        yield from self._scanner.skip_blanks()
        if not (yield from self._scanner.accept(marker)):
            self._scanner.rewind(start)

    def _call(self, dialect: CallSyntax, start: int, offered_only: bool) -> Reader[bool | None]:
        """Returns whether the section may hold another call, or None if this was not one."""
        scanner, output = self._scanner, self._output
        body = scanner.offset
        landmarks = self._openers.landmarks
        reader = CallReader(scanner, output, dialect, self._tools, landmarks, offered_only)
        verdict = yield from reader.read()
        if verdict is CallOutcome.NO_HEAD:
            scanner.rewind(start)
            return None
        if verdict is CallOutcome.WHOLE and scanner.offset <= self._quoted_until:
            verdict = CallOutcome.INVALID
        if verdict is CallOutcome.WHOLE:
            output.end_call()
        elif verdict is CallOutcome.BROKEN:
            self._back_to_swallowed_call(body)

        yield from self._framing(dialect.tail)
        closed = yield from self._framing(dialect.close)
        if verdict is not CallOutcome.WHOLE:
            output.fail_call(scanner.since(start))
        readable = verdict in (CallOutcome.WHOLE, CallOutcome.INVALID)
        self._in_bad_section = not closed and not readable
        return readable and not closed and (dialect.between is not None or bool(dialect.close))

    def _back_to_swallowed_call(self, body: int) -> None:
        """A string that was never closed runs into the next call: go back to that call's opener."""
        scanner = self._scanner
        text = scanner.since(body).lstrip()
        found = max((text.rfind(marker, 1) for marker in self._openers.after_failure), default=-1)
        if found > 0 and scanner.offset > self._quoted_until:
            self._quoted_until = scanner.offset
            scanner.rewind(scanner.offset - len(text) + found)

    def _framing(self, spelling: str) -> Reader[bool]:
        """Consumes whichever of a spelling's pieces are there. Returns whether any was."""
        scanner, found = self._scanner, False
        for piece in pieces(spelling):
            start = scanner.offset
            yield from scanner.skip_blanks()
            if (yield from scanner.accept(piece)):
                found = True
                continue
            if (yield from scanner.accept_rest_of(piece)):
                return True
            scanner.rewind(start)
        return found
