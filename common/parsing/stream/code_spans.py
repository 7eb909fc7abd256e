"""Knows when the answer is inside Markdown code, where a call is an example and must not run."""

import re

_DELIMITER = re.compile(r"\\?`+|~{3,}")
_FENCE_LENGTH = 3


class CodeSpans:
    """Text is only collected as it passes, and is read when a call's marker raises the question."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self.add = self._unread.append
        self.delimiter = ""
        """What opened the code that the text has reached, or "" outside code."""
        self.is_unrelated = False
        """Whether that code holds other text but no call, as it does if it was never closed."""
        self._has_call = False
        self._opened_on_this_line = False
        self._line_has_text = False

    @property
    def is_fence(self) -> bool:
        return len(self.delimiter) >= _FENCE_LENGTH

    def catch_up(self) -> None:
        first, *later = "".join(self._unread).split("\n")
        self._unread.clear()
        self._read_line(first, is_whole=bool(later))
        for number, line in enumerate(later, start=1):
            self._opened_on_this_line = self._line_has_text = False
            if not self.is_fence:
                self.close()
            self._read_line(line, is_whole=number < len(later))

    def add_example(self) -> None:
        self._has_call = self._line_has_text = True
        self.is_unrelated = False

    def close(self) -> None:
        self.delimiter, self.is_unrelated, self._has_call = "", False, False

    def _read_line(self, line: str, is_whole: bool) -> None:
        position, length = 0, len(line.rstrip())
        for run in _DELIMITER.finditer(line):
            self._read_text(line[position : run.start()])
            position = run.end()
            if self.delimiter:
                if self._closes(run[0].lstrip("\\"), ends_line=is_whole and position == length):
                    self.close()
            elif run[0][0] == "`" or (run[0][0] == "~" and not self._line_has_text):
                self.delimiter, self._opened_on_this_line = run[0], True
            self._line_has_text = True
        self._read_text(line[position:])

    def _read_text(self, text: str) -> None:
        if text.strip():
            self._line_has_text = True
            names_language = self.is_fence and self._opened_on_this_line
            self.is_unrelated |= bool(self.delimiter) and not (names_language or self._has_call)

    def _closes(self, run: str, ends_line: bool) -> bool:
        if not self.is_fence:
            return run == self.delimiter
        is_in_place = self._opened_on_this_line or ends_line or not self._line_has_text
        return is_in_place and run.startswith(self.delimiter)
