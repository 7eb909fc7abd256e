"""Turns call deltas into whole calls, for consumers that cannot take a call back."""

from collections.abc import Iterable
from dataclasses import dataclass

from .events import CallArguments, CallEnd, CallFailed, CallStart, Content, Event, Reasoning


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Folded:
    """A run of events, joined into the three parts of an assistant's message."""

    content: str
    reasoning: str
    calls: list[ToolCall]


class WholeCalls:
    """Holds each call until it is known to be valid. A failed call becomes content."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[CallStart, list[str]]] = {}
        self._num_calls = 0

    def push(self, events: Iterable[Event]) -> list[Content | Reasoning | ToolCall]:
        ready: list[Content | Reasoning | ToolCall] = []
        for event in events:
            match event:
                case Content() | Reasoning():
                    ready.append(event)
                case CallArguments():
                    self._open[event.index][1].append(event.text)
                case CallStart():
                    self._open[event.index] = (event, [])
                case CallEnd():
                    start, pieces = self._open.pop(event.index)
                    ready.append(ToolCall(self._num_calls, start.id, start.name, "".join(pieces)))
                    self._num_calls += 1
                case CallFailed():
                    del self._open[event.index]
                    ready.append(Content(event.text))
        return ready

    def fold(self, events: Iterable[Event]) -> Folded:
        """Like `push`, but joins what is ready. It suits a whole output or one step of it."""
        content = reasoning = ""
        calls: list[ToolCall] = []
        for item in self.push(events):
            if isinstance(item, Content):
                content += item.text
            elif isinstance(item, Reasoning):
                reasoning += item.text
            else:
                calls.append(item)
        return Folded(content, reasoning, calls)
