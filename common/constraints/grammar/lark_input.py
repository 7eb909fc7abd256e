"""A tool whose input is a text in a caller's Lark grammar, as OpenAI's custom tools have.

The grammar is rewritten as GBNF, which speaks of single characters. So it can also be spelled with
JSON's escapes, for the models that write a call's arguments as JSON.
"""

import json
import sys
from array import array
from functools import cache
from typing import Any, cast

import regex

from ...errors import InvalidRequest

# Lark reads any other import from the disk.
_FOREIGN_IMPORT = regex.compile(
    r"%import(?![ \t]*common[ \t]*(?:\.\w+[ \t]*(?:$|->|//)|\())", regex.M
)
# Lark's own ESCAPED_STRING looks behind, which no grammar can.
_LOOKBEHIND, _WITHOUT = r".*?(?<!\\)(\\\\)*?", r'(?:[^"\\\n]|\\.)*'
_PIECE = regex.compile(
    r"""
    (?P<opens> \(\?(?P<flags>[a-z]*): | \(\?P?<\w+> | \((?!\?) ) | \(\?(?P<set>[a-z]+)\)
    | (?P<closes> \) ) | (?P<syntax> \| | [*+?] | \{\d*,\d*\} | \{\d+\} ) \??
    | (?P<assertion> \( | [$^] | \\[bBAZz1-9] )
    | \[\^?\]?(?:\\.|[^\]\\])*\] | \\(?:x..|u....|U........|[pPN]\{.*?\}|.) | .
    """,
    regex.VERBOSE | regex.DOTALL,
)
_NEEDS_ESCAPE = (*range(0x20), ord('"'), ord("\\"))


def to_gbnf(source: str, *, in_json: bool = False, then: str = "") -> str:
    """A text in the grammar, as a JSON string if `in_json`, followed by `then`."""
    terminals, rules, ignored = _load(source)
    symbols = [*(rule.origin for rule in rules), *terminals]
    names = {symbol.name: f"r{number}" for number, symbol in enumerate(symbols)}
    gap = f"({' | '.join(names[name] for name in ignored)})* " if ignored else ""
    options: dict[str, list[str]] = {}
    for rule in rules:
        parts = ((gap if part.is_term else "") + names[part.name] for part in rule.expansion)
        options.setdefault(rule.origin.name, []).append(" ".join(parts))
    for terminal in terminals:
        options[terminal.name] = [_translate(terminal.pattern.to_regexp(), in_json)]
    quote = _literal('"') if in_json else ""
    lines = [f"{names[name]} ::= {' | '.join(bodies)}" for name, bodies in options.items()]
    return "\n".join([f"root ::= {quote} {names['start']} {gap}{quote} {_literal(then)}", *lines])


def _load(source: str) -> Any:
    """The terminals, each as one regex; the rules, in plain BNF; and the names to ignore."""
    import lark.load_grammar  # Few requests need it, and it would slow every start.

    if _FOREIGN_IMPORT.search(source):
        raise InvalidRequest("a Lark grammar may import only from common")
    try:
        # The `Lark` class would also build a lexer, which refuses the /(.*)/ of Codex's patches.
        grammar, _ = cast(Any, lark.load_grammar).load_grammar(source, "<grammar>", [], False)
        return grammar.compile(["start"], set())
    except (lark.LarkError, regex.error) as error:
        raise InvalidRequest(f"it is not valid Lark: {str(error)[:300]}") from None


def _translate(pattern: str, in_json: bool) -> str:
    """GBNF has a regex's groups and repetitions, so only the characters need another spelling."""
    written: list[str] = []
    flags = [""]
    for piece in _PIECE.finditer(pattern.replace(_LOOKBEHIND, _WITHOUT)):
        if piece["assertion"] or "x" in flags[-1]:
            raise InvalidRequest("a terminal has a lookaround, anchor, backreference or x flag")
        if piece["opens"]:
            flags.append(flags[-1] + (piece["flags"] or ""))
            written.append("(")
        elif piece["closes"] and flags[1:]:
            flags.pop()
            written.append(")")
        elif piece["set"]:
            flags[-1] += piece["set"]
        elif syntax := piece["syntax"]:
            written.append(syntax.replace("{,", "{0,"))
        else:
            written.append(_one_character(piece[0], flags[-1], in_json))
    return " ".join(written)


@cache
def _one_character(pattern: str, flags: str, in_json: bool) -> str:
    # Searching all of Unicode takes milliseconds, so a plain letter is spared it.
    is_plain = "i" not in flags and regex.fullmatch(r"[^.\\]|\\\W", pattern, regex.DOTALL)
    if is_plain:
        return _literal(
            json.dumps(pattern[-1], ensure_ascii=False)[1:-1] if in_json else pattern[-1]
        )
    try:
        run = regex.compile(f"(?{flags}:{pattern})+")
    except regex.error as error:
        raise InvalidRequest(f"a terminal is not a valid regex: {error}") from None
    spans = [found.span() for found in run.finditer(_every_character())]
    escapes: list[str] = []
    for code in _NEEDS_ESCAPE if in_json else ():
        if run.fullmatch(chr(code)):
            escapes.append(_literal(json.dumps(chr(code))[1:-1]))
            halves = (((low, min(end, code)), (max(low, code + 1), end)) for low, end in spans)
            spans = [(low, end) for pair in halves for low, end in pair if low < end]
    ranges = "".join(f"\\U{low:08x}-\\U{end - 1:08x}" for low, end in spans)
    return f"({' | '.join([f'[{ranges}]', *escapes] if ranges or not escapes else escapes)})"


@cache
def _every_character() -> str:
    """Each at the index of its code. A million `chr`s would take more memory than a grammar may."""
    codes = array("I", range(sys.maxunicode + 1))
    return codes.tobytes().decode("utf-32", "surrogatepass")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
