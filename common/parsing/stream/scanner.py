"""Text that arrives in chunks, and the few ways to read it.

A method that returns a `Reader` yields until the input decides its answer, so no answer depends
on where chunks were cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]

MAX_WORD = 256
_BLANKS = re.compile(r"\s*")


class Markers:
    """A set of strings to search for."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        self.texts = frozenset(texts)
        # Shortest first: a marker that begins another must win however the text is cut.
        whole = [re.escape(text) for text in sorted(self.texts, key=len)]
        prefixes = {text[:end] for text in texts for end in range(1, len(text))}
        unfinished = [re.escape(prefix) + r"\Z" for prefix in prefixes]
        initials = {re.escape(text[0]) for text in texts}
        self.find = re.compile("|".join(whole) or "(?!)").search
        self.find_or_prefix = re.compile("|".join(whole + unfinished) or "(?!)").search
        self.find_initial = re.compile("|".join(initials) or "(?!)").search


@lru_cache(maxsize=512)
def markers(*texts: str) -> Markers:
    return Markers(texts)


class Scanner:
    """A cursor over the stream. Consumed text can be read again until `forget` is called."""

    __slots__ = ("_base", "_past", "buffer", "ended", "finish_reason", "idle", "position")

    def __init__(self) -> None:
        self.buffer = ""
        self.position = 0
        self.ended = False
        self.finish_reason: str | None = None
        self.idle = False  # in `prose` with nothing held back: plain text may go around the scanner
        self._base = 0
        self._past: list[str] = []

    def push(self, text: str) -> None:
        if position := self.position:
            self._past.append(self.buffer[:position])
            self._base += position
            self.buffer = self.buffer[position:] + text
            self.position = 0
        else:
            self.buffer += text

    @property
    def offset(self) -> int:
        return self._base + self.position

    def rewind(self, offset: int) -> None:
        if offset < self._base:
            self.buffer = self._last(self._base - offset) + self.buffer
            while offset < self._base:
                piece = self._past.pop()
                self._base -= len(piece)
                if self._base < offset:
                    self._past.append(piece[: offset - self._base])
            self._base = offset
        self.position = offset - self._base

    def since(self, offset: int) -> str:
        """The text consumed from `offset` on."""
        start = offset - self._base
        return self._last(-start) + self.buffer[max(start, 0) : self.position]

    def _last(self, count: int) -> str:
        """The last `count` characters before the buffer."""
        pieces: list[str] = []
        for piece in reversed(self._past):
            if count <= 0:
                break
            pieces.append(piece[-count:])
            count -= len(piece)
        return "".join(reversed(pieces))

    def forget(self) -> None:
        self._past.clear()

    def advance(self, count: int = 1) -> str:
        start = self.position
        self.position += count
        return self.buffer[start : self.position]

    def peek(self) -> Reader[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.buffer) and not self.ended:
            yield
        return self.buffer[self.position : self.position + 1]

    def skip_blanks(self) -> Reader[str]:
        """Moves to the next non-blank character and returns it, or "" at the end."""
        while True:
            self.position = end_of(_BLANKS, self.buffer, self.position)
            if self.position < len(self.buffer) or self.ended:
                return self.buffer[self.position : self.position + 1]
            yield

    def accept(self, *options: str) -> Reader[str]:
        """Consumes and returns the first option that comes next, or returns ""."""
        for option in options:
            while (
                len(self.buffer) - self.position < len(option)
                and not self.ended
                and option.startswith(self.buffer[self.position :])
            ):
                yield
            if self.buffer.startswith(option, self.position):
                self.position += len(option)
                return option
        return ""

    def accept_rest_of(self, *options: str) -> Reader[bool]:
        """Consumes the rest of the output if that is an option that was cut short."""
        if whole := (yield from self.accept(*options)):
            self.position -= len(whole)
        if whole or not self.ended:
            return False
        rest = self.buffer[self.position : self.position + max(map(len, options))]
        return any(option.startswith(rest) for option in options) and bool(self.advance(len(rest)))

    def word(self, run: re.Pattern[str], limit: int = MAX_WORD) -> Reader[str]:
        """Consumes up to `limit` characters of `run`, a pattern of the form `[...]*`."""
        while True:
            found = run.match(self.buffer, self.position, self.position + limit)
            end = found.end() if found else self.position
            if end < len(self.buffer) or self.ended:
                return self.advance(end - self.position)
            yield

    def until(self, stops: Markers, sink: Sink) -> Reader[str]:
        """Passes on text up to the next marker, and returns that unconsumed, or "" at the end."""
        while (marker := self._pass(stops, sink)) is None:
            yield
        return marker

    def prose(self, stops: Markers, sink: Sink) -> Reader[str]:
        """As `until`, for text that will never be read again."""
        while (marker := self._pass(stops, sink)) is None:
            self.forget()
            self.idle = self.position == len(self.buffer)
            yield
        self.idle = False
        return marker

    def _pass(self, stops: Markers, sink: Sink) -> str | None:
        buffer, start = self.buffer, self.position
        found = (stops.find if self.ended else stops.find_or_prefix)(buffer, start)
        self.position = end = found.start() if found else len(buffer)
        if end > start:
            sink(buffer[start:end])
        if found and found[0] in stops.texts:
            return found[0]
        return "" if self.ended else None


class Machine:
    """Drives a reader: gives it each chunk, and lets it run until it needs more."""

    __slots__ = ("_reader", "scanner")

    def __init__(self, read: Callable[[Scanner], Reader[object]]) -> None:
        self.scanner = Scanner()
        self._reader = read(self.scanner)

    def feed(self, text: str) -> None:
        self.scanner.push(text)
        next(self._reader, None)

    def finish(self, reason: str | None = None) -> None:
        self.scanner.ended, self.scanner.finish_reason = True, reason
        next(self._reader, None)


def end_of(run: re.Pattern[str], text: str, start: int) -> int:
    found = run.match(text, start)
    return found.end() if found else start
