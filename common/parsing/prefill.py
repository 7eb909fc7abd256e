"""Output that continues a message which the request began: an assistant prefill."""

from typing import Protocol

from .formats.syntax import ReasoningFormat, for_prompt
from .stream.events import CallEnd, CallFailed, CallStart, Content, Event, Reasoning


class Parser(Protocol):
    def feed(self, text: str) -> list[Event]: ...
    def finish(self, reason: str | None = None) -> list[Event]: ...


class PrefilledParser:
    """A parser that has read the prefill, and reports only what the model adds to it.

    A call that the prefill began is the exception. It is reported whole, as part of one is no use.
    """

    def __init__(self, parser: Parser, twin: Parser, prefill: str) -> None:
        """`twin` is a second new parser. Ending it reveals the text that `parser` holds back."""
        self._parser = parser
        self._open_call: list[Event] = []
        for event in parser.feed(prefill):
            if isinstance(event, CallStart) or self._open_call:
                self._open_call.append(event)
            if isinstance(event, CallEnd | CallFailed):
                self._open_call.clear()
        twin.feed(prefill)
        held = [e for e in twin.finish() if isinstance(e, Content | Reasoning | CallFailed)]
        self._held = "".join(event.text for event in held)
        self._holds_reasoning = any(isinstance(event, Reasoning) for event in held)

    def feed(self, text: str) -> list[Event]:
        return self._without_prefill(self._parser.feed(text))

    def finish(self, reason: str | None = None) -> list[Event]:
        return self._without_prefill(self._parser.finish(reason))

    def _without_prefill(self, events: list[Event]) -> list[Event]:
        if not (self._held or self._open_call):
            return events
        events, self._open_call = self._open_call + events, []
        for event in events:
            if isinstance(event, CallEnd):
                self._held = ""
            elif isinstance(event, Content | Reasoning | CallFailed):
                self._trim(event)
        return [e for e in events if not isinstance(e, Content | Reasoning) or e.text]

    def _trim(self, event: Content | Reasoning | CallFailed) -> None:
        count = min(len(self._held), len(event.text))
        is_same_kind = isinstance(event, Reasoning) == self._holds_reasoning
        if is_same_kind and event.text[:count] == self._held[:count]:
            event.text, self._held = event.text[count:], self._held[count:]
        else:
            self._held = ""  # It was the start of a marker, which the model has completed.


def settled_prompt(reasoning_format: ReasoningFormat | None, prompt: str, prefill: str) -> str:
    """The prompt, ending with a marker that shows whether the prefill left the reasoning open."""
    if not (prefill and reasoning_format and reasoning_format.blocks):
        return prompt + prefill
    row = for_prompt(reasoning_format, prompt)
    block = row.opened_by(prompt)
    if block and not any(closer in prefill for closer in block.close):
        return prompt
    return prompt + row.blocks[0].close[0]
