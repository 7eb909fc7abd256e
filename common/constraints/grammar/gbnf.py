"""Parses GBNF, llama.cpp's grammar notation, into a graph of shared nodes."""

import re
import sys
from dataclasses import dataclass
from typing import Literal, NoReturn

from ...errors import InvalidRequest
from ..schema.patterns import MAX_REPEATS
from ..schema.schemas import MAX_NESTING
from .writer import SpecialTokens

Kind = Literal["text", "class", "token", "rule", "sequence", "choice", "repeat"]


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """Equal nodes are one object, so a node can be a key at no cost however deep it is."""

    kind: Kind
    children: tuple["Node", ...] = ()
    text: str = ""  # of a literal, or a rule's name
    ranges: tuple[tuple[int, int], ...] = ()  # of a class
    low: int = 0  # of a repeat, or a token's id
    high: int | None = None


_GAP = re.compile(r"(?:[\s\ufeff]+|#[^\n]*)*+")
_NAME = re.compile(r"[\w-]++")
_HEAD = re.compile(r"([\w-]++)\s*::=")
_LITERAL = re.compile(r'"((?:[^"\\]++|\\.)*+)"', re.DOTALL)
_CLASS = re.compile(r"\[(\^?+)((?:[^\]\\]++|\\.)*+)\]", re.DOTALL)
_COUNT = re.compile(r"\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")
_CHAR = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CHARS = re.compile(_CHAR, re.DOTALL)
_RANGES = re.compile(f"({_CHAR})(?:-({_CHAR}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

# Two rules of LocalAI's JSON grammars do not keep their promise. Its blank space never has to end,
# and its strings admit control characters, which JSON does not.
_STRING = r'"\"" ([^"\\%s] | "\\" (["\\/bfnrt] | "u"' + " [0-9a-fA-F]" * 4 + r'))* "\"" %s'
_REPAIRS = (
    (r"([ \t\n] ws)?", r"[ \t\n]{0,24}"),
    *((_STRING % ("", gap), _STRING % (r"\x00-\x1f", gap)) for gap in ("ws", "space")),
)


class Gbnf:
    def __init__(self, source: str, specials: SpecialTokens) -> None:
        self._specials = specials
        self._nodes: dict[tuple[object, ...], Node] = {}
        self._source, self._position = "", 0
        repairs = {self._fragment(old): self._fragment(new) for old, new in _REPAIRS}
        self._bodies: dict[str, Node] = {}
        self._source, self._position = source, 0
        while self._peek():
            head = self._match(_HEAD) or self._fail("expected `name ::=`")
            body = self._choice(0)
            self._bodies[head[1]] = self._unrolled(head[1], repairs.get(body, body))
        self.root = self.node("rule", text="root")

    def body(self, rule: Node) -> Node:
        if rule.text not in self._bodies:
            raise InvalidRequest(f"the GBNF grammar does not define the rule {rule.text[:80]!r}")
        return self._bodies[rule.text]

    def node(
        self,
        kind: Kind,
        *children: Node,
        text: str = "",
        ranges: tuple[tuple[int, int], ...] = (),
        low: int = 0,
        high: int | None = None,
    ) -> Node:
        if kind in ("sequence", "choice") and len(children) == 1:
            return children[0]
        fields = (kind, children, text, ranges, low, high)
        return self._nodes.setdefault(fields, Node(*fields))

    def _unrolled(self, name: str, body: Node) -> Node:
        """Turns recursion at either end into repetition, which can be part of a lexeme."""
        itself = self.node("rule", text=name)
        before: list[Node] = []
        bases: list[Node] = []
        after: list[Node] = []
        for option in self._options(body):
            items = option.children if option.kind == "sequence" else (option,)
            if items[-1:] == (itself,):
                before.append(self.node("sequence", *items[:-1]))
            elif items[:1] == (itself,):
                after.append(self.node("sequence", *items[1:]))
            else:
                bases.append(option)
        if not bases:
            raise InvalidRequest(f"the GBNF rule {name[:80]!r} can never end")
        if not before and not after:
            return body
        left, right = (
            [self.node("repeat", self.node("choice", *side))] if side else []
            for side in (before, after)
        )
        return self.node("sequence", *left, self.node("choice", *bases), *right)

    def _options(self, node: Node) -> list[Node]:
        if node.kind == "repeat" and (node.low, node.high) == (0, 1):
            return [*self._options(node.children[0]), self.node("sequence")]
        return list(node.children) if node.kind == "choice" else [node]

    def _fragment(self, source: str) -> Node:
        self._source, self._position = source, 0
        return self._choice(0)

    def _choice(self, depth: int) -> Node:
        options = [self._sequence(depth)]
        while self._peek() == "|":
            self._position += 1
            options.append(self._sequence(depth))
        return self.node("choice", *options)

    def _sequence(self, depth: int) -> Node:
        items: list[Node] = []
        while self._peek() not in ("", "|", ")") and not _HEAD.match(self._source, self._position):
            item = self._item(depth)
            while bounds := self._bounds():
                item = self.node("repeat", item, low=bounds[0], high=bounds[1])
            items.append(item)
        if len(items) > MAX_REPEATS:
            self._fail(f"a sequence has more than {MAX_REPEATS} items")
        return self.node("sequence", *items)

    def _item(self, depth: int) -> Node:
        if found := self._match(_LITERAL):
            text = "".join(self._character(spelling) for spelling in _CHARS.findall(found[1]))
            atoms = [
                self.node("token", low=atom)
                if isinstance(atom, int)
                else self.node("text", text=atom)
                for atom in self._specials.split(text)
            ]
            return self.node("sequence", *atoms)
        if found := self._match(_CLASS):
            return self.node("class", ranges=self._ranges(found[2], negated=bool(found[1])))
        if found := self._match(_NAME):
            return self.node("rule", text=found[0])
        if (char := self._peek()) not in "(.":
            self._fail(f"unclosed {char}" if char in '"[' else f"unexpected {char!r}")
        self._position += 1
        if char == ".":
            return self.node("class", ranges=((0, sys.maxunicode),))
        if depth == MAX_NESTING:
            self._fail(f"parentheses are nested more than {MAX_NESTING} deep")
        group = self._choice(depth + 1)
        if self._peek() != ")":
            self._fail("expected `)`")
        self._position += 1
        return group

    def _bounds(self) -> tuple[int, int | None] | None:
        if bounds := _QUANTIFIERS.get(self._peek()):
            self._position += 1
            return bounds
        if found := self._match(_COUNT):
            high = found[3] if found[2] else found[1]
            return int(found[1]), int(high) if high else None
        return None

    def _ranges(self, spelling: str, negated: bool) -> tuple[tuple[int, int], ...]:
        ranges = sorted(
            (ord(self._character(low)), ord(self._character(high or low)))
            for low, high in _RANGES.findall(spelling)
        )
        if any(low > high for low, high in ranges):
            self._fail("a range in a character class runs backwards")
        if negated:
            gaps: list[tuple[int, int]] = []
            start = 0
            for low, high in [*ranges, (sys.maxunicode + 1, 0)]:
                if low > start:
                    gaps.append((start, low - 1))
                start = max(start, high + 1)
            ranges = gaps
        return tuple(ranges) or self._fail("a character class is empty")

    def _character(self, spelling: str) -> str:
        if len(spelling) > 2:
            code = int(spelling[2:], 16)
            return (
                chr(code) if code <= sys.maxunicode else self._fail(f"no character is {spelling}")
            )
        if len(spelling) == 2 and spelling[1].isalnum():
            return _ESCAPES.get(spelling[1]) or self._fail(f"unknown escape {spelling}")
        return spelling[-1]

    def _peek(self) -> str:
        self._match(_GAP)
        return self._source[self._position : self._position + 1]

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._position):
            self._position = found.end()
        return found

    def _fail(self, problem: str) -> NoReturn:
        line = self._source.count("\n", 0, self._position) + 1
        raise InvalidRequest(f"the grammar is not valid GBNF: line {line}: {problem}")
