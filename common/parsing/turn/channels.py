"""Reads a turn that is a series of messages, each with a header that says what its body is."""

import re

from ..arguments.tools import Tools
from ..formats.syntax import Channels
from ..stream.events import Content, Reasoning
from ..stream.scanner import Machine, Reader, Scanner, markers
from ..stream.sink import EventSink
from .answer import AnswerReader, Openers, openers_of

_RECIPIENT_RUN = re.compile(r"[\w.:/=-]*")


class ChannelReader:
    def __init__(
        self, output: EventSink, prompt: str, channels: Channels, openers: Openers, tools: Tools
    ) -> None:
        self._output = output
        self._channels = channels
        self._openers = openers
        self._tools = tools
        self._is_thinking = prompt.rstrip().endswith(channels.thinking.strip())
        self._answer: Machine | None = None
        self._body_ends = markers(*channels.ends, channels.start, channels.answer.strip())
        self.markers = markers(*self._body_ends.texts, *openers.after_failure)

    def plain_kind(self) -> type[Content] | type[Reasoning] | None:
        prose = self._output.reasoning if self._is_thinking else self._output.content
        return (
            None
            if prose.holding or (self._answer and not self._answer.scanner.idle)
            else prose.kind
        )

    def read(self, scanner: Scanner) -> Reader[None]:
        while (yield from scanner.peek()):
            if header := (yield from self._header(scanner)):
                self._is_thinking = header.endswith(self._channels.thinking.strip())
                (self._output.reasoning if self._is_thinking else self._output.content).frame()
            if self._is_thinking:
                yield from scanner.prose(self._body_ends, self._output.reasoning.write)
            else:
                # Where a call needs a header of its own, one in an answer is only quoted.
                is_quoting = (
                    header.endswith(self._channels.answer.strip()) and not self._channels.call_kinds
                )
                yield from self._read_answer(
                    scanner, openers_of(()) if is_quoting else self._openers
                )
            yield from scanner.accept(*self._channels.ends)
            self._is_thinking = False

    def _header(self, scanner: Scanner) -> Reader[str]:
        """Consumes a header, but not a call's opener that ends it. Any part may be missing."""
        start = body = scanner.offset
        yield from scanner.skip_blanks()
        if (yield from scanner.accept(self._channels.start)):
            body = scanner.offset
        yield from scanner.skip_blanks()
        yield from scanner.word(_RECIPIENT_RUN)
        if (yield from scanner.accept(*self._channels.header_ends)):
            body = scanner.offset
        elif opener := (yield from scanner.accept(*self._channels.call_kinds)):
            body = scanner.offset - len(opener)
        scanner.rewind(body)
        return scanner.since(start)

    def _read_answer(self, scanner: Scanner, openers: Openers) -> Reader[None]:
        # A scanner of its own keeps a broken call from reading on into the next message.
        def read_body(inner: Scanner) -> Reader[None]:
            return AnswerReader(inner, self._output, openers, self._tools).answer((), ())

        self._answer = answer = Machine(read_body)
        end = yield from scanner.prose(self._body_ends, answer.feed)
        answer.finish("stop" if end else scanner.finish_reason)
        self._answer = None
