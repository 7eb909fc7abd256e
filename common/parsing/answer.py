"""Reads text with sections of calls in it: the answer, or reasoning that may end in a call."""

from collections.abc import Callable
from functools import lru_cache

from .call_reader import CallReader, Tools, Verdict
from .events import CallEnd
from .scanner import Markers, Reader, Scanner, markers
from .sink import EventSink
from .syntax import CallSyntax, marker_of, pieces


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


def _markers_in(spellings: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(marker_of, spellings))))


openers_of = lru_cache(maxsize=128)(Openers)


class AnswerReader:
    def __init__(self, scanner: Scanner, output: EventSink, openers: Openers, tools: Tools) -> None:
        self._scanner = scanner
        self._output = output
        self._openers = openers
        self._tools = tools
        self._in_bad_section = False
        self._quoted_until = 0  # a call that ends by here lies inside a failed call's string

    def answer(self, openers: tuple[str, ...], closers: tuple[str, ...]) -> Reader[None]:
        """One of `openers` at the start, and of `closers` at the end, is dropped."""
        scanner, content = self._scanner, self._output.content
        start = scanner.offset
        yield from scanner.skip_blanks()
        content.write(scanner.since(start))
        if (yield from scanner.accept(*openers)):
            content.frame()
        yield from self._bare_section()

        while marker := (yield from scanner.prose(self._stops(closers), content.write)):
            framing = self._wrapper_end(marker) if marker in closers else self._any_section()
            if not (yield from framing):
                content.write(scanner.advance())

    def reasoning(self, is_unclosed: Callable[[], bool]) -> Reader[None]:
        """Calls count only if they end the output and the block never closes."""
        scanner, output = self._scanner, self._output
        while (yield from scanner.prose(self._stops(), output.reasoning.write)):
            start = scanner.offset
            self._output = trial = EventSink()
            while (yield from self._any_section()):
                yield from scanner.skip_blanks()
            has_call = any(isinstance(event, CallEnd) for event in trial.events)
            if has_call and not (yield from scanner.peek()) and is_unclosed():
                output.events += trial.events
            else:
                output.reasoning.write(scanner.since(start) or scanner.advance())

    def _stops(self, closers: tuple[str, ...] = ()) -> Markers:
        openers = self._openers
        return markers(
            *(openers.after_failure if self._in_bad_section else openers.usual), *closers
        )

    def _wrapper_end(self, closer: str) -> Reader[bool]:
        """The wrapper's closer is framing only if nothing but calls can follow it."""
        scanner = self._scanner
        start = scanner.offset
        scanner.advance(len(closer))
        is_last = not (yield from scanner.skip_blanks())
        is_last = is_last or bool((yield from scanner.accept(*self._openers.usual)))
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
        for piece in pieces(opener):
            yield from scanner.skip_blanks()
            if not (yield from scanner.accept(piece)):
                scanner.rewind(start)
                return False
        goes_on = yield from self._call(dialect, start, offered_only)
        if goes_on is None:
            self._in_bad_section |= bool(opener) and dialect.between is not None
            return False
        while goes_on:
            start = scanner.offset
            yield from self._framing(dialect.between or "")
            goes_on = yield from self._call(dialect, start, offered_only)
            self._in_bad_section |= goes_on is None
        return True

    def _call(self, dialect: CallSyntax, start: int, offered_only: bool) -> Reader[bool | None]:
        """Returns whether the section may hold another call, or None if this was not one."""
        scanner, output = self._scanner, self._output
        body = scanner.offset
        landmarks = self._openers.landmarks
        reader = CallReader(scanner, output, dialect, self._tools, landmarks, offered_only)
        verdict = yield from reader.read()
        if verdict is Verdict.NO_HEAD:
            scanner.rewind(start)
            return None
        if verdict is Verdict.WHOLE and scanner.offset <= self._quoted_until:
            verdict = Verdict.INVALID
        if verdict is Verdict.WHOLE:
            output.end_call()
        elif verdict is Verdict.BROKEN:
            self._back_to_swallowed_call(body)

        yield from self._framing(dialect.tail)
        closed = yield from self._framing(dialect.close)
        if verdict is not Verdict.WHOLE:
            output.fail_call(scanner.since(start))
        readable = verdict in (Verdict.WHOLE, Verdict.INVALID)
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
