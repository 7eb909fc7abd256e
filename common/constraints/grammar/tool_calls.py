"""Tool calls as a grammar, spelled as the table of formats spells them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...errors import InvalidRequest
from ...parsing.formats.syntax import CallSyntax, Envelope, JsonObject, pieces
from .arguments import arguments
from .writer import Expr, LarkWriter, escaped, repeat

_COUNTER = Expr("/[0-9]{1,4}/")
_CALL_ID = Expr("/[A-Za-z0-9]{9}/")
_PLACEHOLDER = re.compile(r"(\{\w+\})")


class Calls:
    """`tools` maps each name to its parameters' schema."""

    def __init__(
        self, grammar: LarkWriter, dialect: CallSyntax, tools: Mapping[str, Any], parallel: bool
    ) -> None:
        self._grammar = grammar
        self._dialect = dialect
        self._parallel = parallel
        self._calls = {name: self._call(name, parameters) for name, parameters in tools.items()}

    def block(self, already_written: str = "") -> Expr:
        """From the opener, less what is `already_written` of it, to the closer."""
        dialect = self._dialect
        parts = [self._one(before=dialect.open.removeprefix(already_written))]
        if self._parallel and dialect.between is not None:
            parts.append(repeat(self._one(before=dialect.between)))
        return self._grammar.rule(self._grammar.sequence(*parts, dialect.close))

    def run(self) -> Expr:
        """One call, or several if that is allowed, with nothing around them."""
        block = self.block()
        if not self._parallel or self._dialect.between is not None:
            return block
        return Expr(f"{block} {repeat(self._grammar.sequence(self._dialect.joiner, block))}")

    def _one(self, before: str) -> Expr:
        address = self._dialect.address
        return self._grammar.choice(
            self._grammar.sequence(address.format(name=name), before, *call)
            for name, call in self._calls.items()
        )

    def _call(self, name: str, parameters: Any) -> list[str]:
        notation = self._dialect.arguments
        try:
            body = arguments(self._grammar, notation, parameters)
        except InvalidRequest as error:
            raise InvalidRequest(f"tool {name!r}: {error}") from None
        if isinstance(notation, Envelope):
            return [self._dialect.head, *_envelope(notation, name), *body, "}", self._dialect.tail]
        fills = {
            "{name}": [name],
            "{counter}": [_COUNTER],
            "{id}": [_CALL_ID],
            "{header}": [f"functions.{name}:", _COUNTER],
        }
        head = [fills.get(piece, [piece]) for piece in _PLACEHOLDER.split(self._dialect.head)]
        return [*(part for parts in head for part in parts), *body, self._dialect.tail]


def _envelope(envelope: Envelope, name: str) -> list[str]:
    spelled = json.dumps(name, ensure_ascii=False)
    if envelope.name_key is None:
        return [f"{{{spelled}: "]
    counter = [f'"{envelope.counter_key}": "', _COUNTER, '", '] if envelope.counter_key else []
    return ["{", *counter, f'"{envelope.name_key}": {spelled}, "{envelope.arguments_key}": ']


def bare_start(dialect: CallSyntax, names: list[str]) -> str:
    """A pattern for the start of any text that the parser could read as an unmarked call."""
    name = f"(?:{'|'.join(map(escaped, names))})"
    opener = "".join(rf"\s*{escaped(piece)}" for piece in pieces(dialect.open))
    if len(pieces(dialect.open)) > 1:
        opener += "?"  # The parser does without the bracket of a list that has a marker.
    if isinstance(dialect.arguments, Envelope):
        return rf'{opener}\s*\{{(?s:.*)"name"\s*:\s*"{name}"'
    if isinstance(dialect.arguments, JsonObject):
        return rf"\s*{name}\s*\{{"
    return rf"{opener}(?:\s*|\s*[\w.-]+\((?s:.*)\)[\s,]*){name}\("
