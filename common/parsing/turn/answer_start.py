"""Finds where the answer begins, for a caller that must know before the parser reads the text."""

from ..formats.syntax import ReasoningFormat, for_prompt
from ..stream.scanner import Machine, Reader, Scanner, markers


class AnswerStart:
    """Splits a stream into the reasoning, with its markers, and everything after that."""

    def __init__(self, reasoning_format: ReasoningFormat, prompt: str) -> None:
        self._format = for_prompt(reasoning_format, prompt)
        self._opened = self._format.opened_by(prompt)
        self._reasoning: list[str] = []
        self._machine = Machine(self._read)
        self.is_found = False

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer in `text`. What is still undecided comes out later."""
        if self.is_found:
            return "", text
        self._machine.feed(text)
        reasoning = "".join(self._reasoning)
        self._reasoning.clear()
        return reasoning, self._rest() if self.is_found else ""

    def finish(self) -> tuple[str, str]:
        if self.is_found:
            return "", ""
        self._machine.finish()
        return "".join(self._reasoning), self._rest()

    def _rest(self) -> str:
        scanner = self._machine.scanner
        return scanner.buffer[scanner.position :]

    def _read(self, scanner: Scanner) -> Reader[None]:
        write, blocks = self._reasoning.append, {block.open: block for block in self._format.blocks}
        start = scanner.offset
        yield from scanner.skip_blanks()
        if block := blocks.get((yield from scanner.accept(*blocks)), self._opened):
            write(scanner.since(start))
            if not (closer := (yield from scanner.prose(markers(*block.close), write))):
                return
            start = scanner.offset
            scanner.advance(len(closer))
            yield from scanner.skip_blanks()
        if (yield from scanner.accept(*(opener for opener, _ in self._format.wrappers))) or block:
            yield from scanner.skip_blanks()
            write(scanner.since(start))
        else:
            scanner.rewind(start)
        self.is_found = True
