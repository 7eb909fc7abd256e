"""Writes a grammar in llguidance's Lark.

Two facts about llguidance shape everything built on this:

- Its lexer is greedy and never backs up. It goes on while any allowed lexeme can, so a lexeme is
  lost if a longer one takes the next byte. Adjacent text is therefore joined into one literal.
- A special token matches only by id, never as text, while the parser sees only text. So a marker
  that is a token is written by id, and free text must not spell it out in pieces.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from llguidance import regex_to_lark

from ...errors import InvalidRequest
from ..schema.patterns import check_repeats

# llguidance compiles rules recursively, and overflows an 8 MiB stack between 1,000 and 4,000 deep.
MAX_RULE_DEPTH = 400
# Its parser fails in the middle of an output if it has over 2,000 items for what may come next.
MAX_WIDTH = 1700

# Blank space is bounded through the separators: before 1.8, a bound in whitespace_pattern has no
# effect. With nothing to skip, JSON also shares a lexer with the rules around it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Expr(str):
    """A Lark expression, as opposed to text for the model to write."""

    __slots__ = ()

    @property
    def is_terminal(self) -> bool:
        """Of a single name or literal: Lark's rules are the names in lower case."""
        return not self[0].islower()


EMPTY = Expr('""')
ANY_TEXT = Expr("/(?s:.*)/")


def quoted(text: str) -> Expr:
    return Expr(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f"))


def check_width(count: int, what: str) -> None:
    if count > MAX_WIDTH:
        raise InvalidRequest(f"it has {count} {what} in one place, and at most {MAX_WIDTH} fit")


def regex(pattern: str, ascii_classes: str = "d") -> Expr:
    check_repeats(pattern)
    return Expr(f"/{regex_to_lark(pattern, ascii_classes)}/") if pattern else EMPTY


def escaped(text: str) -> str:
    """`text` as a regular expression."""
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def repeat(item: str, low: int = 0, high: int | None = None) -> Expr:
    if high is not None and high < low:
        raise InvalidRequest(f"a repetition of at least {low} and at most {high} is impossible")
    return EMPTY if high == 0 else Expr(f"({item}){{{low},{'' if high is None else high}}}")


def optional(item: str) -> Expr:
    return Expr(f"({item})?")


def separated(item: Expr, comma: Expr, low: int = 0, high: int | None = None) -> Expr:
    if high == 0:
        return EMPTY
    more = repeat(f"{comma} {item}", max(int(low) - 1, 0), None if high is None else int(high) - 1)
    return Expr(f"{item} {more}") if low else optional(f"{item} {more}")


class SpecialTokens:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        longest_first = sorted(ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str | int]:
        """Runs of text, and the ids of the tokens between them."""
        parts = enumerate(self._pattern.split(text))
        return [self.ids[part] if index % 2 else part for index, part in parts if part]

    def occur_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None


class LarkWriter:
    def __init__(self, specials: SpecialTokens) -> None:
        self.specials = specials
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], Expr] = {}
        self._num_names = 0

    def reserve(self, prefix: str = "r") -> Expr:
        """A name to `define` later, for a rule that refers to itself."""
        self._num_names += 1
        return Expr(f"{prefix}{self._num_names}")

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, *, lazy: bool = False) -> Expr:
        return self._named("r", "[lazy]" if lazy else "", body)

    def terminal(self, body: str) -> Expr:
        return self._named("T", "", body)

    def _named(self, prefix: str, attributes: str, body: str) -> Expr:
        if (name := self._names.get((prefix, attributes, body))) is None:
            name = self._names[prefix, attributes, body] = self.reserve(prefix)
            self.define(name + attributes, body)
        return name

    def choice(self, options: Iterable[str]) -> Expr:
        if not (body := " | ".join(options)):
            raise InvalidRequest("the constraint has a choice with no possible option")
        return self.rule(body)

    def sequence(self, *parts: str) -> Expr:
        """Joins expressions and text. Special tokens in the text are written by id."""
        items: list[str] = []
        for is_expr, group in groupby(filter(None, parts), lambda part: isinstance(part, Expr)):
            run = list(group)
            items += run if is_expr else map(_atom, self.specials.split("".join(run)))
        return Expr(" ".join(items) or EMPTY)

    def json(self, schema: Mapping[str, Any]) -> Expr:
        options = {**schema, "x-guidance": _JSON_OPTIONS}
        return self.rule(f"%json {json.dumps(options, ensure_ascii=False)}")

    def text(self, without: Sequence[str] = (), *, not_starting: Sequence[str] = ()) -> Expr:
        """Any text that holds none of some strings, and starts like none of some patterns."""
        banned = [f"(?s:.*){escaped(marker)}" for marker in without] + list(not_starting)
        if not banned:
            return self.terminal(ANY_TEXT)
        return self.terminal(f"{ANY_TEXT} & ~/(?:{'|'.join(banned)})(?s:.*)/")

    def through(self, text: Expr, marker: str) -> Expr:
        """A terminal that cannot hold `marker`, and then the marker."""
        atoms = self.specials.split(marker)
        if all(isinstance(atom, str) for atom in atoms):
            return self.rule(f"{text} {quoted(marker)}", lazy=True)
        if isinstance(atoms[0], str):
            text = self.terminal(f"{text} {_atom(atoms.pop(0))}")
        return Expr(" ".join([text, *map(_atom, atoms)]))

    def render(self, start: str) -> str:
        rules = "\n".join([f"start: {start}", *self._lines])
        # llguidance tokenizes forced text the usual way. Where that gives a special token, the
        # grammar then rejects it, and the request fails half-way.
        spells_token = self.specials.occur_in(rules.replace("\\", ""))
        return f"%llguidance {json.dumps({'no_forcing': True} if spells_token else {})}\n{rules}\n"


def _atom(atom: str | int) -> str:
    return f"<[{atom}]>" if isinstance(atom, int) else quoted(atom)


_LARK_TOKEN = re.compile(
    r"""
    "(?:\\.|[^"\\\n])*+" | (?:\#|//).* | /(?:\\.|[^/\\])++/ | <[^<>\s]++>
    | (?P<defines> ^[ \t]*+[?!]*+(?P<rule>[\w-]++)(?:::_)?[ \t]*+(?:\[[^\n]*?\])?[ \t]*+:(?!:) )
    | (?P<name> [\w-]++ ) | (?P<opens> [(\[] ) | (?P<closes> [)\]] )
    """,
    re.VERBOSE | re.MULTILINE,
)


def check_depth(lark: str) -> None:
    """Refuses a chain of rules long enough to overflow llguidance's stack and end the process."""
    uses: dict[str, list[tuple[str, int]]] = {}
    current: list[tuple[str, int]] = []
    level = 1  # a group takes as much stack as a rule
    for token in _LARK_TOKEN.finditer(lark):
        if token["defines"]:
            current, level = uses.setdefault(token["rule"], []), 1
        elif token["name"]:
            current.append((token["name"], level))
        else:
            level = max(1, level + bool(token["opens"]) - bool(token["closes"]))

    heights: dict[str, int] = {}

    def height(name: str, depth: int) -> int:
        if name in uses and name not in heights and depth <= MAX_RULE_DEPTH:
            heights[name] = 0
            for used, step in uses[name]:
                heights[name] = max(heights[name], step + height(used, depth + step))
        if depth + heights.get(name, 0) > MAX_RULE_DEPTH:
            raise InvalidRequest(f"the grammar nests rules over {MAX_RULE_DEPTH} deep; flatten it")
        return heights.get(name, 0)

    for name in uses:
        height(name, 0)
