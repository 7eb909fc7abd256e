"""Translates GBNF to Lark without changing its language.

GBNF has no lexer, and llguidance has a greedy one. Lexemes of one character are always right, but
make each mask some fifty times slower. So we start from the largest pieces that have no recursion,
and split a piece only if greed could matter: if it can both end and go on at the same character, or
if a different lexeme can start at the same place with the same character. A grammar without
recursion stays one lexeme.

Sets of characters are bit masks, with one bit for all of non-ASCII. That can only split too much.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

from .gbnf import Gbnf, Node
from .writer import EMPTY, Expr, LarkWriter, quoted, repeat

_NON_ASCII = 128
_TOKEN = 1 << 129
_START = 1 << 130


@dataclass(frozen=True, slots=True)
class _Shape:
    nullable: bool = False
    first: int = 0
    last: int = 0
    anywhere: int = 0
    extends: int = 0  # what may continue a text that already matches

    def then(self, other: "_Shape") -> "_Shape":
        anywhere = self.anywhere | other.anywhere
        extends = other.extends | (self.extends if other.nullable else 0)
        return _Shape(
            self.nullable and other.nullable,
            self.first | (other.first if self.nullable else 0),
            other.last | (self.last if other.nullable else 0),
            anywhere,
            anywhere if self.extends & other.first else extends,
        )

    def either(self, other: "_Shape") -> "_Shape":
        nullable, first = self.nullable or other.nullable, self.first | other.first
        anywhere = self.anywhere | other.anywhere
        extends = self.extends | other.extends | (first if nullable else 0)
        extends = anywhere if self.first & other.first else extends
        return _Shape(nullable, first, self.last | other.last, anywhere, extends)

    def repeated(self, low: int, high: int | None) -> "_Shape":
        extends = self.extends | (self.first if low != high else 0)
        if high != 1 and self.extends & self.first:
            extends = self.anywhere
        return _Shape(self.nullable or low == 0, self.first, self.last, self.anywhere, extends)


_NOTHING = _Shape(nullable=True)


def translate(grammar: LarkWriter, source: str) -> Expr:
    return _GbnfTranslator(grammar, Gbnf(source, grammar.specials)).run()


class _GbnfTranslator:
    def __init__(self, grammar: LarkWriter, gbnf: Gbnf) -> None:
        self._grammar = grammar
        self._gbnf = gbnf
        self._shapes: dict[Node, _Shape] = {}
        self._split: set[Node] = set()  # these become rules; the nodes just below them, lexemes
        self._names: dict[tuple[Node, bool], Expr] = {}

    def run(self) -> Expr:
        self._visit(self._gbnf.root, set())
        while sum(self._update_shape(node) for node in list(self._shapes)):
            pass  # recursive rules settle after a few rounds
        while unsafe := self._unsafe_lexemes():
            self._split |= unsafe
            for literal in [node for node in unsafe if node.kind == "text"]:
                for character in self._children(literal):
                    self._update_shape(character)
        return self._write(self._gbnf.root, in_lexeme=False)

    def _children(self, node: Node) -> tuple[Node, ...]:
        if node.kind == "rule":
            return (self._gbnf.body(node),)
        if node.kind == "text" and node in self._split:
            return tuple(self._gbnf.node("text", text=char) for char in node.text)
        return node.children

    def _visit(self, node: Node, path: set[Node]) -> bool:
        """Returns whether the node reaches recursion or a special token, which no lexeme can."""
        if node in path:
            return True
        if node not in self._shapes:
            path.add(node)
            is_rule = node.kind == "token"
            for child in self._children(node):
                is_rule |= self._visit(child, path)
            path.remove(node)
            self._shapes[node] = _Shape()
            if is_rule:
                self._split.add(node)
        return node in self._split

    def _update_shape(self, node: Node) -> bool:
        old = self._shapes.get(node, _Shape())
        parts = [self._shapes[child] for child in self._children(node)]
        if node.kind == "text":
            bits = [1 << min(ord(char), _NON_ASCII) for char in node.text]
            new = _Shape(False, bits[0], bits[-1], reduce(int.__or__, bits))
        elif node.kind in ("class", "token"):
            mask = _mask(node) or _TOKEN
            new = _Shape(False, mask, mask, mask)
        elif node.kind == "choice":
            new = reduce(_Shape.either, parts)
        elif node.kind == "repeat":
            new = parts[0].repeated(node.low, node.high)
        else:
            new = reduce(_Shape.then, parts, _NOTHING)
        self._shapes[node] = new
        return new != old

    def _neighbours(self) -> dict[Node, tuple[int, int]]:
        """What may come just before and just after each rule and lexeme."""
        found = {self._gbnf.root: (_START, 0)}
        pending = {self._gbnf.root}
        while pending:
            if (node := pending.pop()) not in self._split:
                continue
            children = self._children(node)
            shapes = [self._shapes[child] for child in children]
            before, after = ([mask] * len(children) for mask in found[node])
            if node.kind == "repeat" and node.high != 1:
                before[0] |= shapes[0].last
                after[0] |= shapes[0].first
            elif node.kind in ("sequence", "text"):
                for i, shape in enumerate(shapes[:-1]):
                    before[i + 1] = shape.last | (before[i] if shape.nullable else 0)
                for i, shape in reversed(list(enumerate(shapes[1:]))):
                    after[i] = shape.first | (after[i + 1] if shape.nullable else 0)
            for child, left, right in zip(children, before, after, strict=True):
                old = found.get(child, (0, 0))
                if found.get(child) != (new := (old[0] | left, old[1] | right)):
                    found[child] = new
                    pending.add(child)
        return found

    def _unsafe_lexemes(self) -> set[Node]:
        lexemes = {n: sides for n, sides in self._neighbours().items() if n not in self._split}
        # For each first character: after which characters one lexeme starts with it, and two do.
        once: dict[int, int] = defaultdict(int)
        twice: dict[int, int] = defaultdict(int)
        for node, (before, _) in lexemes.items():
            for bit in _bits(self._shapes[node].first):
                twice[bit] |= once[bit] & before
                once[bit] |= before
        unsafe: set[Node] = set()
        for node, (before, after) in lexemes.items():
            if node.kind == "class" or (node.kind == "text" and len(node.text) == 1):
                continue
            shape = self._shapes[node]
            if shape.extends & after or any(twice[bit] & before for bit in _bits(shape.first)):
                unsafe.add(node)
        return unsafe

    def _write(self, node: Node, in_lexeme: bool) -> Expr:
        in_lexeme = in_lexeme or node not in self._split
        if node.kind == "token":
            return Expr(f"<[{node.low}]>")
        if node.kind == "class":
            return _class(node)
        if node.kind == "text" and in_lexeme:
            return quoted(node.text)
        if not (children := self._children(node)):
            return EMPTY
        if node.kind == "rule" and in_lexeme:
            return self._write(children[0], in_lexeme)
        if (name := self._names.get((node, in_lexeme))) is None:
            name = self._names[node, in_lexeme] = self._grammar.reserve("T" if in_lexeme else "r")
            parts: list[Expr] = []
            for child in children:
                parts.append(self._write(child, in_lexeme))
            if node.kind == "repeat":
                parts = [repeat(parts[0], node.low, node.high)]
            self._grammar.define(name, (" | " if node.kind == "choice" else " ").join(parts))
        return name


def _mask(node: Node) -> int:
    mask = 0
    for low, high in node.ranges:
        mask |= (2 << min(high, _NON_ASCII)) - (1 << min(low, _NON_ASCII))
    return mask


def _bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def _class(node: Node) -> Expr:
    ranges: list[str] = []
    for low, high in node.ranges:  # surrogates are not characters, and may not bound a range
        low = 0xE000 if 0xD800 <= low <= 0xDFFF else low
        high = 0xD7FF if 0xD800 <= high <= 0xDFFF else high
        if low <= high:
            ranges.append(f"\\x{{{low:x}}}" + (f"-\\x{{{high:x}}}" if high > low else ""))
    return Expr(f"/[{''.join(ranges)}]/")
