"""Reads gpt-oss's messages: `<|start|>assistant HEADER <|message|> BODY <|end|>`.

This is no row for `channels.py`. There a header is fixed text, and a call is marked inside a body.
Here a header's parts come in any order, one of them makes the body a call, and that body is bare
JSON. One reader for both would branch at every step.
"""

import re

from ..arguments.json_values import Broken, JsonFaults, is_object, read_value
from ..stream.events import Content, Reasoning
from ..stream.scanner import Reader, Scanner, markers
from ..stream.sink import EventSink

_START, _CHANNEL, _MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_CONSTRAIN = "<|constrain|>"
_TERMINATORS = ("<|end|>", "<|call|>", "<|return|>")
_BODY_ENDS = markers(*_TERMINATORS, _START, _CHANNEL)

_MAX_HEADER_PARTS = 12
_HEADER_WORD = re.compile(r"[\w.:/=-]*")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_PLAIN_HEADERS = [
    f"{start}{_CHANNEL}{channel}{_MESSAGE}"
    for start in ("", f"{_START}assistant")
    for channel in ("analysis", "commentary", "final")
]
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


class HarmonyReader:
    markers = _BODY_ENDS

    def __init__(self, output: EventSink, prompt: str, has_tools: bool, reasons: bool) -> None:
        self._output = output
        self._has_tools = has_tools
        self._analysis = output.reasoning if reasons else output.content
        self._prose = output.content  # where the current body goes
        prefilled = prompt.rstrip().endswith(_MESSAGE)
        self._prompt_header = prompt.rpartition(_START)[2] if prefilled else None

    def plain_kind(self) -> type[Content] | type[Reasoning] | None:
        return None if self._prose.holding else self._prose.kind

    def read(self, scanner: Scanner) -> Reader[None]:
        if self._prompt_header is not None:
            yield from self._body(scanner, self._prompt_header, scanner.offset)
        while (yield from scanner.peek()):
            start = scanner.offset
            if (header := (yield from self._header(scanner))) is not None:
                yield from self._body(scanner, header, start)
                continue
            scanner.rewind(start)
            if not (yield from self._cut_off_header(scanner)):
                self._prose.write((yield from scanner.accept(_START, _CHANNEL)))
                yield from self._text(scanner)

    def _header(self, scanner: Scanner) -> Reader[str | None]:
        start = scanner.offset
        yield from scanner.skip_blanks()
        first = yield from scanner.accept(_START, _CHANNEL, "to=", "assistant")
        for _ in range(_MAX_HEADER_PARTS if first else 0):
            yield from scanner.skip_blanks()
            marker = yield from scanner.accept(_MESSAGE, _CHANNEL, _CONSTRAIN)
            if marker == _MESSAGE:
                return scanner.since(start)
            if not marker and not (yield from scanner.word(_HEADER_WORD)):
                break
        return None

    def _cut_off_header(self, scanner: Scanner) -> Reader[bool]:
        """The token limit may fall inside a header, which says nothing unless it begins a call."""
        start = scanner.offset
        if (yield from scanner.accept(_START, _CHANNEL)):
            scanner.rewind(start)
            return (yield from scanner.accept_rest_of(*_PLAIN_HEADERS))
        return False

    def _body(self, scanner: Scanner, header: str, start: int) -> Reader[None]:
        output = self._output
        recipient = _RECIPIENT.search(header)
        is_analysis = not recipient and _ANALYSIS.search(header)
        self._prose = self._analysis if is_analysis else output.content
        self._prose.frame()
        if recipient and self._has_tools:
            output.start_call(recipient[1])
            if (yield from self._arguments(scanner)):
                output.end_call()
            else:
                output.fail_call(scanner.since(start))
        yield from self._text(scanner)

    def _arguments(self, scanner: Scanner) -> Reader[bool]:
        arguments = self._output.arguments
        if (yield from scanner.skip_blanks()) != "{":
            arguments.append("{}")
            return bool((yield from scanner.accept(*_TERMINATORS)))
        faults = JsonFaults(scanner, _BODY_ENDS)
        try:
            yield from read_value(scanner, arguments.append, faults)
        except Broken:
            return False
        return not faults.found and is_object("".join(arguments))

    def _text(self, scanner: Scanner) -> Reader[None]:
        yield from scanner.prose(_BODY_ENDS, self._prose.write)
        if (yield from scanner.accept(*_TERMINATORS)):
            self._prose = self._output.content  # text outside any message is still an answer
