"""The parser of a whole output: an optional thinking block, then the answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from .arguments.tools import Tools
from .formats.syntax import ReasoningBlock, ReasoningFormat, ToolFormat, channels_of, for_prompt
from .formats.tool_calls import HARMONY
from .stream.events import Content, Event, Reasoning
from .stream.scanner import Machine, Reader, Scanner, markers
from .stream.sink import EventSink
from .turn.answer import AnswerReader, LastThought, openers_of
from .turn.channels import ChannelReader
from .turn.harmony import HarmonyReader

_NO_REASONING = ReasoningFormat("none", ())


def starts_in_reasoning(reasoning_format: ReasoningFormat | None, prompt: str) -> bool:
    """Whether the prompt has opened a thinking block."""
    return for_prompt(reasoning_format or _NO_REASONING, prompt).opened_by(prompt) is not None


class OutputParser:
    """Parses one generation. How the text is cut into chunks never changes the result.

    `feed` takes decoded text with special tokens kept and the stop token removed. With no `tools`,
    tool markers are ordinary text. No input makes it raise.
    """

    def __init__(
        self,
        tool_format: ToolFormat | None,
        reasoning_format: ReasoningFormat | None,
        *,
        prompt: str,
        tools: Sequence[Mapping[str, Any]],
    ) -> None:
        self._output = EventSink()
        self._document: HarmonyReader | ChannelReader | _BlockReader
        if any(row and row.name == HARMONY for row in (tool_format, reasoning_format)):
            has_tools, reasons = bool(tool_format and tools), reasoning_format is not None
            self._document = HarmonyReader(self._output, prompt, has_tools, reasons)
        elif channels := channels_of(tool_format, reasoning_format):
            openers = openers_of(tool_format.dialects if tool_format and tools else ())
            self._document = ChannelReader(self._output, prompt, channels, openers, Tools(tools))
        else:
            self._document = _BlockReader(
                self._output, prompt, tool_format, reasoning_format, tools
            )
        self._machine = Machine(self._document.read)
        self._find_initial = self._document.markers.find_initial
        self._plain: type[Content] | type[Reasoning] | None = None
        self._remember = self._output.code.add

    def feed(self, text: str) -> list[Event]:
        # Most chunks are plain text in the middle of plain text, and need not wake any reader.
        if self._plain is not None and text and self._find_initial(text) is None:
            self._remember(text)
            return [self._plain(text)]
        self._machine.feed(text)
        self._plain = self._document.plain_kind() if self._machine.scanner.idle else None
        output = self._output
        self._remember = output.code.add if self._plain is Content else output.reasoning.said.append
        return self._output.take()

    def finish(self, reason: str | None = None) -> list[Event]:
        """Releases what was held back. Call it once, after the last `feed`.

        `reason` is "stop" if the model ended its turn, "length" if it was cut short, or unknown.
        Some repairs are safe only if nothing more was to come.
        """
        self._machine.finish(reason)
        self._output.content.finish()
        return self._output.take()


class _BlockReader:
    def __init__(
        self,
        output: EventSink,
        prompt: str,
        tool_format: ToolFormat | None,
        reasoning_format: ReasoningFormat | None,
        tools: Sequence[Mapping[str, Any]],
    ) -> None:
        self._output = output
        self._tools = Tools(tools)
        dialects = for_prompt(tool_format, prompt).dialects if tool_format and tools else ()
        self._openers = openers_of(dialects)
        self._format = row = for_prompt(reasoning_format or _NO_REASONING, prompt)
        self._opened = row.opened_by(prompt)
        self._thoughts: Machine | None = None
        if row.closed_by(prompt):
            output.content.frame()
        # A caller that has not made the stop markers stop tokens leaves them in the text.
        stops = tool_format.stop_markers if tool_format and tools else ()
        self._closers = (*[closer for _, closer in row.wrappers], *stops)
        self.markers = markers(
            *self._openers.after_failure,
            *[closer for block in row.blocks for closer in block.close],
            *self._closers,
        )

    def plain_kind(self) -> type[Content] | type[Reasoning] | None:
        thoughts = self._thoughts
        prose = self._output.reasoning if thoughts else self._output.content
        return None if prose.holding or (thoughts and not thoughts.scanner.idle) else prose.kind

    def read(self, scanner: Scanner) -> Reader[None]:
        start = scanner.offset
        blocks = {block.open: block for block in self._format.blocks}
        yield from scanner.skip_blanks()
        opener = yield from scanner.accept(*blocks)
        if block := blocks.get(opener, self._opened):
            yield from self._think(scanner, block)
        else:
            scanner.rewind(start)
        # A closer with nothing to close is dropped too. MiniMax M3 writes one to skip thinking.
        strays = [closer for block in blocks.values() for closer in block.close if "<" in closer]
        openers = (*[opener for opener, _ in self._format.wrappers], *strays)
        reader = AnswerReader(scanner, self._output, self._openers, self._tools)
        yield from reader.answer(openers, self._closers)

    def _think(self, scanner: Scanner, block: ReasoningBlock) -> Reader[None]:
        output = self._output
        yield from scanner.skip_blanks()
        while (yield from scanner.accept(block.open)):
            yield from scanner.skip_blanks()
        closer, last = yield from self._read_thoughts(scanner, block)
        output.content.frame()
        scanner.advance(len(closer))
        has_no_answer = bool(last or not closer) and not (yield from scanner.skip_blanks())
        if last and has_no_answer and scanner.finish_reason != "length":
            output.events += last.events
        elif last:
            output.reasoning.write(last.text)
        elif has_no_answer and self._opened and scanner.finish_reason == "stop":
            # The model ignored the block that the prompt opened, so what it wrote is its answer.
            output.content.write("".join(output.reasoning.said))

    def _read_thoughts(
        self, scanner: Scanner, block: ReasoningBlock
    ) -> Reader[tuple[str, LastThought | None]]:
        """Reads up to the block's closer, and returns that, or "" if the output ends first."""
        last: LastThought | None = None

        # The thoughts get a scanner of their own, so that a call quoted in them, however
        # unfinished, cannot read past the block's closer.
        def read(inner: Scanner) -> Reader[None]:
            nonlocal last
            last = yield from AnswerReader(
                inner, self._output, self._openers, self._tools
            ).reasoning()

        self._thoughts = thoughts = Machine(read)
        closer = yield from scanner.prose(markers(*block.close), thoughts.feed)
        thoughts.finish(scanner.finish_reason)
        self._thoughts = None
        return closer, last
