"""Rewrites Python literals and Gemma's notation as JSON, token by token. Nothing is evaluated."""

import re
import sys
import unicodedata
from dataclasses import dataclass

from ..formats.syntax import GemmaLiterals, PythonLiterals
from ..stream.scanner import Reader, Scanner, Sink, markers
from .json_values import MAX_DEPTH, CutOff, JsonFaults, encodable, escape

POSITIONAL = "\x00"
"""Begins the stand-in key of a value that the model gave no name."""

_PYTHON_WORD = re.compile(r"""[^\s,:=()\[\]{}'"<]*""")
_GEMMA_WORD = re.compile(r"[^\n,:\[\]{}<]*")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_PYTHON_FLOAT = re.compile(r"[-+]?(?=.*[.eE])[0-9_]*\.?[0-9_]*(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
# Text before a quote which shows that the quote opens another string: a keyword or an operator.
_BEFORE_NEW_STRING = re.compile(r"\w\s*=\s*\Z|\A\s*[\s+*%]\s*\Z")
_LOOK_BACK = 32

_ESCAPES = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX_WIDTHS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]*")
_OCTAL = re.compile(r"[0-7]*")
_CHARACTER_NAME = re.compile(r"[{A-Za-z0-9 -]*")


@dataclass(slots=True)
class _Bracket:
    closer: str
    json_closer: str
    holds_keywords: bool = False
    needs_comma: bool = False  # `(1)` is not a tuple, but its `[` has already been sent


class LiteralReader:
    def __init__(
        self,
        scanner: Scanner,
        notation: PythonLiterals | GemmaLiterals,
        write: Sink,
        faults: JsonFaults,
    ) -> None:
        self._scanner = scanner
        self._notation = notation
        self._write = write
        self._faults = faults
        self._brackets: list[_Bracket] = []
        self._after_value = False
        self._comma = False  # held back, since a trailing one is fine here but not in JSON
        self._has_key = False  # whether any keyword has been read
        self._num_positional = 0

    def arguments(self) -> Reader[None]:
        """Reads a call's arguments, from their opening bracket."""
        self._write("{")
        closer = _BRACKETS[self._scanner.advance()]
        self._brackets.append(_Bracket(closer, "}", holds_keywords=closer == ")"))
        yield from self.value()

    def value(self) -> Reader[None]:
        scanner = self._scanner
        word_run = _PYTHON_WORD if isinstance(self._notation, PythonLiterals) else _GEMMA_WORD
        while self._brackets or not self._after_value:
            char = yield from scanner.skip_blanks()
            if not char:
                raise CutOff
            if char in ",:=[]{}" or (char in "()" and word_run is _PYTHON_WORD):
                self._punctuation(scanner.advance())
            elif char in "'\"<" and (yield from self._string()):
                pass
            elif word := (yield from scanner.word(word_run)):
                is_key = (yield from scanner.skip_blanks()) in (":", "=")
                self._word(word.rstrip(), is_key)
            else:
                scanner.advance()
                self._faults.note()

    @property
    def _is_among_keywords(self) -> bool:
        return bool(self._brackets) and self._brackets[-1].holds_keywords

    def _begin_value(self, is_key: bool = False) -> None:
        if self._after_value:
            self._faults.note()
        if self._comma:
            self._write(", ")
        self._comma, self._after_value = False, True
        if self._is_among_keywords:
            self._has_key |= is_key
            if not self._has_key:
                self._write(f'"{escape(POSITIONAL)}{self._num_positional}": ')
                self._num_positional += 1

    def _punctuation(self, char: str) -> None:
        inner = self._brackets[-1] if self._brackets else _Bracket("", "")
        if char in _BRACKETS:
            self._begin_value()
            opener, closer = "{}" if char == "{" else "[]"
            self._write(opener)
            self._brackets.append(_Bracket(_BRACKETS[char], closer, needs_comma=char == "("))
            self._after_value = False
            valid = len(self._brackets) <= MAX_DEPTH
        elif char in ",:=":
            valid = self._after_value and char in (",", "=" if inner.holds_keywords else ":")
            self._comma, self._after_value, inner.needs_comma = char == ",", False, False
            if not self._comma:
                self._write(": ")
        else:
            valid = char == inner.closer and not (inner.needs_comma and self._after_value)
            del self._brackets[-1:]
            self._write(inner.json_closer)
            self._comma, self._after_value = False, True
        if not valid:
            self._faults.note()

    def _word(self, word: str, is_key: bool) -> None:
        self._begin_value(is_key)
        if is_key:
            self._write(f'"{escape(word)}"')
        elif scalar := _scalar(word):
            self._write(scalar)
        else:
            self._faults.note()

    def _string(self) -> Reader[bool]:
        scanner, notation = self._scanner, self._notation
        # Gemma has a token for its quote, yet sometimes writes ordinary ones.
        raw_quotes = (notation.quote,) if isinstance(notation, GemmaLiterals) else ()
        if not (quote := (yield from scanner.accept(*raw_quotes, '"""', "'''", '"', "'"))):
            return False
        self._begin_value()
        self._write('"')
        stops = markers(quote) if quote in raw_quotes else markers(quote, "\\")
        may_hold_quotes = len(quote) == 1 and self._is_among_keywords
        run_start, num_inner = scanner.offset, 0
        while stop := (yield from scanner.until(stops, self._text)):
            run = scanner.since(max(run_start, scanner.offset - _LOOK_BACK))
            scanner.advance(len(stop))
            if stop == "\\":
                self._write(encodable(escape((yield from self._escape_sequence()))))
                continue
            is_inner = may_hold_quotes and (yield from self._string_goes_on())
            if (is_inner or num_inner) and _BEFORE_NEW_STRING.search(run):
                self._faults.note()
            elif is_inner:
                self._text(quote)
                run_start, num_inner = scanner.offset, num_inner + 1
                continue
            self._write('"')
            return True
        raise CutOff

    def _string_goes_on(self) -> Reader[bool]:
        """Whether the quote just read was left unescaped, as what follows cannot end a value."""
        start = self._scanner.offset
        following = yield from self._scanner.skip_blanks()
        self._scanner.rewind(start)
        return following not in ("", ",", ")")

    def _text(self, text: str) -> None:
        self._write(escape(text))

    def _escape_sequence(self) -> Reader[str]:
        """Reads what follows a backslash. As in Python, an unknown escape stays as written."""
        scanner = self._scanner
        char = yield from scanner.peek()
        if char in _ESCAPES:
            return _ESCAPES[scanner.advance()]
        if char == "/" and self._notation != PythonLiterals(json_spelling=False):
            return scanner.advance()
        if digits := (yield from scanner.word(_OCTAL, 3)):
            return chr(int(digits, 8))
        start = scanner.offset
        if char in _HEX_WIDTHS:
            scanner.advance()
            digits = yield from scanner.word(_HEX, _HEX_WIDTHS[char])
            if len(digits) == _HEX_WIDTHS[char] and int(digits, 16) <= sys.maxunicode:
                return chr(int(digits, 16))
        elif char == "N":
            name = yield from scanner.word(_CHARACTER_NAME)
            if name.startswith("N{") and (yield from scanner.accept("}")):
                try:
                    return unicodedata.lookup(name[2:])
                except KeyError:
                    pass
        scanner.rewind(start)
        return "\\"


def _scalar(word: str) -> str | None:
    if word in ("true", "false", "null") or _JSON_NUMBER.fullmatch(word):
        return word
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    try:
        return repr(float(word) if _PYTHON_FLOAT.fullmatch(word) else int(word, 0))
    except ValueError:
        return None


def python_to_json(text: str) -> str | None:
    """A whole Python literal in JSON's spelling, which is still to be checked; or None."""
    scanner = Scanner()
    scanner.push(text.strip())
    scanner.ended = True
    parts: list[str] = []
    faults = JsonFaults(scanner, markers())
    try:
        next(LiteralReader(scanner, PythonLiterals(), parts.append, faults).value(), None)
    except CutOff:
        return None
    return None if faults.found or scanner.position < len(scanner.buffer) else "".join(parts)
