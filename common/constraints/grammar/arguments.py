"""A tool's schema as a grammar for its arguments, in each of the notations that models use."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from ...errors import InvalidRequest
from ...parsing.arguments.schema import allowed_types
from ...parsing.formats.syntax import (
    Arguments,
    Elements,
    GemmaLiterals,
    PythonLiterals,
    Tagged,
    marker_of,
)
from ..schema.schemas import Schema, as_schema, branches, rules_of, standalone
from ..schema.unique import PARAMETER_BITS, unique_constants
from . import strings
from .values import ARRAY_KEYWORDS, COLON, COMMA, OBJECT_KEYWORDS, JsonWriter, each_once
from .writer import EMPTY, Expr, LarkWriter, check_width, repeat, separated

_UNIONS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})

_FREE_KEY = Expr(r"/[A-Za-z0-9_$@\x{c0}-\x{1fff}\x{3040}-\x{d7af}.\/-]{1,64}/")
_SINGLE_QUOTED = Expr(r"""/'(?:[^'\\\x00-\x1f]|\\['"\\nrt])*'/""")
_PYTHON_BOOLEAN = Expr("/True|False/")

_PYTHON_KEY = re.compile(r"""[^\s,:=()\[\]{}'"<]+""")
_GEMMA_KEY = re.compile(r"""[^\s,:=\[\]{}'"<](?:[^\n,:\[\]{}<]*[^\s,:\[\]{}<])?""")
_TAGGED_KEY = re.compile(r"""[^\s<>"](?:[^\n<>"]*[^\s<>"])?""")

Member = Callable[[str, Any], Expr]  # from a key, which may be an expression, and its schema


def arguments(grammar: LarkWriter, notation: Arguments, parameters: Any) -> list[str]:
    """Parts for `LarkWriter.sequence`, from a canonical schema. None allows no arguments."""
    root = as_schema({"properties": {}} if parameters is None else parameters)
    writer = _Writer(grammar, root)
    if isinstance(notation, Tagged):
        return [writer.top(lambda key, value: writer.tagged(notation, key, value), EMPTY)]
    if isinstance(notation, Elements):
        return [writer.top(writer.element(notation.prefix), EMPTY)]
    if isinstance(notation, PythonLiterals):
        return ["(", writer.top(writer.keyword, COMMA), ")"]
    if isinstance(notation, GemmaLiterals):
        return ["{", writer.top(writer.gemma_member(notation.quote), Expr('","')), "}"]
    root = {**root, "type": "object"}
    is_plain = rules_of(root) <= OBJECT_KEYWORDS and not _UNIONS & root.keys()
    if is_plain and "properties" in root and root.get("additionalProperties", False) is False:
        return ["{", writer.members(root, writer.json_member, COMMA), "}"]
    return [writer.json(root)]


class _Writer:
    def __init__(self, grammar: LarkWriter, root: Schema) -> None:
        self._grammar = grammar
        self._root = root
        self._gemma_values: dict[str, Expr] = {}
        self._element_contents: dict[str, Expr] = {}
        self.json = JsonWriter(grammar, root).value

    def top(self, member: Member, comma: Expr) -> Expr:
        objects = [b for b in branches(self._root, self._root) if b["type"] == "object"]
        if not objects:
            raise InvalidRequest("its parameters must be a schema of type object")
        return self._grammar.choice(self.members(branch, member, comma) for branch in objects)

    def members(self, schema: Schema, member: Member, comma: Expr) -> Expr:
        """An object's members. Where some are declared, a model gets to invent no others."""
        _only(schema, OBJECT_KEYWORDS)
        others = schema.get("additionalProperties", True)
        required = list(dict.fromkeys(schema.get("required", [])))
        declared = dict.fromkeys(required, others) | dict(schema.get("properties", {}))
        items = [
            member(key, value)
            for key, value in declared.items()
            if value is not False or key in required
        ]
        if items:
            return self._in_any_order(items, len(required), comma)
        if "properties" in schema or others is False:
            return EMPTY
        return separated(self._grammar.rule(member(_FREE_KEY, others)), comma)

    def _in_any_order(self, items: list[Expr], num_required: int, comma: Expr) -> Expr:
        """Each at most once. LocalAI sorts a schema's keys, so their order tells us nothing.

        The rule's parameter has a bit for each member that has been written.
        """
        grammar = self._grammar
        if len(items) > PARAMETER_BITS:
            check_width(len(items) - num_required, "optional parameters")
            rest = grammar.choice(items[num_required:]) if items[num_required:] else None
            if rest and not num_required:
                return separated(rest, comma)
            start = f" {comma} ".join(items[:num_required])
            return grammar.rule(f"{start} {repeat(f'{comma} {rest}') if rest else ''}")
        items = [*map(grammar.rule, items)]
        first, later = grammar.reserve(), grammar.reserve()
        done = f"{EMPTY} %if is_ones([0:{num_required}])" if num_required else EMPTY
        for name, before in ((first, EMPTY), (later, comma)):
            steps = [
                f"{before} {item} {later}::set_bit({bit}) %if bit_clear({bit})"
                for bit, item in enumerate(items)
            ]
            grammar.define(f"{name}::_", "\n  | ".join([done, *steps]))
        return grammar.rule(f"{first}::0")

    def json_member(self, key: str, schema: Any) -> Expr:
        name = json.dumps(key, ensure_ascii=False)
        return self._grammar.sequence(name, COLON, self.json(schema))

    def keyword(self, key: str, schema: Any) -> Expr:
        """The parser reads JSON as Python. Plain values may also be spelled the Python way."""
        spellings = [self.json(schema)]
        if (plain := standalone(schema, self._root)) == {"type": "string"}:
            spellings.append(_SINGLE_QUOTED)
        elif plain == {"type": "boolean"}:
            spellings.append(_PYTHON_BOOLEAN)
        return self._grammar.sequence(_key(key, _PYTHON_KEY), "=", self._grammar.choice(spellings))

    def tagged(self, tags: Tagged, key: str, schema: Any) -> Expr:
        grammar, closer = self._grammar, marker_of(tags.after)
        padding, _, after = tags.after.partition(closer)

        def before(kind: str) -> tuple[str, str, str]:
            left, _, right = tags.before.partition("{key}")
            stated = right.format(
                string=json.dumps(kind == "string"), type=kind.replace("integer", "number")
            )
            return left, _key(key, _TAGGED_KEY), stated

        options: list[Expr] = []
        is_split = "string" in allowed_types(schema, self._root) or "{type}" in tags.before
        states_type = "{string}" in tags.before or "{type}" in tags.before
        for branch in branches(schema, self._root) if is_split else [schema]:
            kind = branch["type"] if is_split else ""
            if kind == "string":
                _only(branch, strings.KEYWORDS)
                value = strings.raw_string(grammar, branch, closer, padding)
                options.append(grammar.sequence(*before(kind), value, after))
            elif isinstance(key, Expr) and not states_type:
                continue  # the parser reads an undeclared parameter as a string
            else:
                value = self.json(branch)
                if standalone(branch, self._root) == {"type": "boolean"}:
                    value = grammar.choice([value, _PYTHON_BOOLEAN])
                options.append(grammar.sequence(*before(kind), value, tags.after))
        if not options:
            raise InvalidRequest("a parameter has no value that this model's syntax can carry")
        return grammar.choice(options)

    def element(self, prefix: str) -> Member:
        grammar = self._grammar

        def member(key: str, schema: Any) -> Expr:
            name, options = _key(key, _TAGGED_KEY), list[Expr]()
            for branch in branches(schema, self._root):
                if branch["type"] == "string":
                    _only(branch, strings.KEYWORDS)
                    content = [strings.raw_string(grammar, branch, prefix)]
                else:
                    content = [self._element_content(prefix, branch), prefix]
                options.append(grammar.sequence(*content, "</", name, ">"))
            return grammar.sequence(f"{prefix}<", name, ">", grammar.choice(options))

        return member

    def _element_content(self, prefix: str, schema: Schema) -> Expr:
        identity = json.dumps(schema)
        if (name := self._element_contents.get(identity)) is None:
            name = self._element_contents[identity] = self._grammar.reserve()
            self._grammar.define(name, self._element_branch(prefix, schema))
        return name

    def _element_branch(self, prefix: str, schema: Schema) -> Expr:
        grammar, element = self._grammar, self.element(prefix)
        if schema["type"] == "object":
            return self.members(schema, element, EMPTY)
        if schema["type"] == "array":
            return self._items(schema, lambda item: grammar.rule(element("item", item)), EMPTY)
        return self.json(schema)

    def _items(self, schema: Schema, item: Callable[[Any], Expr], comma: Expr) -> Expr:
        if constants := unique_constants(schema, self._root):
            options = [item({"const": constant}) for constant in constants]
            return each_once(self._grammar, options, comma, schema)
        _only(schema, ARRAY_KEYWORDS)
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        return separated(item(schema.get("items", True)), comma, low, high)

    def gemma_member(self, quote: str) -> Member:
        def member(key: str, schema: Any) -> Expr:
            is_bare = isinstance(key, Expr) or _GEMMA_KEY.fullmatch(key)
            name = key if is_bare else quote + key + quote
            return self._grammar.sequence(name, ":", self._gemma_value(quote, schema))

        return member

    def _gemma_value(self, quote: str, schema: Any) -> Expr:
        identity = json.dumps(schema)
        if (name := self._gemma_values.get(identity)) is None:
            name = self._gemma_values[identity] = self._grammar.reserve()
            options = [self._gemma_branch(quote, b) for b in branches(schema, self._root)]
            self._grammar.define(name, self._grammar.choice(options))
        return name

    def _gemma_branch(self, quote: str, schema: Schema) -> Expr:
        grammar, comma = self._grammar, Expr('","')
        if schema["type"] == "string":
            _only(schema, strings.KEYWORDS)
            return grammar.sequence(quote, strings.raw_string(grammar, schema, quote))
        if schema["type"] == "object":
            return grammar.sequence("{", self.members(schema, self.gemma_member(quote), comma), "}")
        if schema["type"] == "array":
            items = self._items(schema, lambda item: self._gemma_value(quote, item), comma)
            return grammar.sequence("[", items, "]")
        return self.json(schema)


def _only(schema: Schema, enforced: Collection[str]) -> None:
    if others := sorted(rules_of(schema).difference(enforced)):
        raise InvalidRequest(f"{', '.join(others)} cannot be enforced in this model's call syntax")


def _key(key: str, readable: re.Pattern[str]) -> str:
    if isinstance(key, Expr) or readable.fullmatch(key):
        return key
    raise InvalidRequest(
        f"the parameter name {key!r} cannot be written in this model's call syntax"
    )
