"""Where readers put their results. Decides which blank space is framing, and numbers the calls."""

import random
import string

from .code_spans import CodeSpans
from .events import CallArguments, CallEnd, CallFailed, CallStart, Content, Event, Reasoning

_ID_ALPHABET = string.ascii_letters + string.digits
_RANDOM = random.SystemRandom()  # the shared generator may be seeded, and would repeat ids


def new_call_id() -> str:
    """Nine letters or digits: Mistral's templates raise on anything else, and no other minds."""
    return "".join(_RANDOM.choices(_ID_ALPHABET, k=9))


class Prose:
    """Content or reasoning. Blank space at the start or after a marker waits for what follows."""

    __slots__ = ("_blanks", "_events", "_framed", "_spoken", "holding", "kind", "said")

    def __init__(self, events: list[Event], kind: type[Content] | type[Reasoning]) -> None:
        self.kind = kind
        self.holding = True
        self.said: list[str] = []
        self._events = events
        self._blanks: list[str] = []
        self._framed = False
        self._spoken = False

    def write(self, text: str) -> None:
        if text := self.release(text) if self.holding else text:
            self.said.append(text)
            self._events.append(self.kind(text))

    def release(self, text: str) -> str:
        """`text` with the blank space that belongs before it, or "" if it is blank itself."""
        if not text or text.isspace():
            self._blanks.append(text)
            return ""
        at_start = self._framed and not self._spoken
        text = text.lstrip() if at_start else "".join(self._blanks) + text
        self._blanks.clear()
        self.holding, self._spoken = False, True
        return text

    def frame(self) -> None:
        """Notes that a marker or a call has passed."""
        self._blanks.clear()
        self.holding = self._framed = True

    def finish(self) -> None:
        if not self._framed and (blanks := "".join(self._blanks)):
            self._events.append(self.kind(blanks))


class EventSink:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.content = Prose(self.events, Content)
        self.reasoning = Prose(self.events, Reasoning)
        self.reasoning.frame()
        self.code = CodeSpans()
        self.arguments: list[str] = []  # of the call being read; readers append to it
        self._index = -1
        self._num_sent = 0
        self._open = False

    def take(self) -> list[Event]:
        self._send_arguments()
        events = self.events.copy()
        self.events.clear()
        return events

    def start_call(self, name: str, call_id: str | None = None) -> None:
        self._index += 1
        self._open = True
        self.events.append(CallStart(self._index, call_id or new_call_id(), name))

    def end_call(self) -> None:
        self._close_call(CallEnd(self._index))
        self.content.frame()

    def fail_call(self, text: str) -> None:
        """Gives up on a call, started or not, whose raw text is `text`."""
        if self._open:
            self._close_call(CallFailed(self._index, self.content.release(text)))
        else:
            self.arguments.clear()
            self.content.write(text)

    def _close_call(self, event: Event) -> None:
        self._send_arguments()
        self.events.append(event)
        self.arguments.clear()
        self._num_sent, self._open = 0, False

    def _send_arguments(self) -> None:
        if self._open and self._num_sent < len(self.arguments):
            if text := "".join(self.arguments[self._num_sent :]):
                self.events.append(CallArguments(self._index, text))
            self._num_sent = len(self.arguments)
