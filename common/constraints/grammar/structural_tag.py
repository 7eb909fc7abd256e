"""Structural tags: the legacy `structures` and `triggers`, and xgrammar's `format`."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import InvalidRequest
from ...json_types import is_dict, is_list
from ...parsing import TOOL_FORMATS
from ...parsing.formats.syntax import Arguments
from ..schema import schemas
from . import lexemes
from .arguments import arguments
from .values import json_value
from .writer import EMPTY, Expr, LarkWriter, optional, regex, repeat

Format = dict[str, Any]


def _notation(name: str, dialect: int = 0) -> Arguments:
    return TOOL_FORMATS[name].dialects[dialect].arguments


_STYLES = {
    "qwen_xml": _notation("qwen3_xml"),
    "minimax_xml": _notation("minimax_m2"),
    "deepseek_xml": _notation("dsml"),
    "deepseek_v4_1_xml": _notation("dsml", 2),
    "glm_xml": _notation("glm", 1),
    "gemma": _notation("gemma4"),
}
_REPEATS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}
_FREE_TEXT = ("any_text", "triggered_tags")


def load(source: str) -> Format:
    tag = schemas.load(source)
    return tag["format"] if "format" in tag else _from_legacy(tag)


def translate(grammar: LarkWriter, tag: Format) -> Expr:
    return _TagTranslator(grammar).write(tag)


def find_schemas(node: Any, begin: str | None = "") -> Iterator[tuple[str | None, Format]]:
    """Each format that has a schema, with the text just before its JSON if that is known.

    The text is empty where the JSON is the whole output.
    """
    if is_list(node):
        for item in node:
            yield from find_schemas(item, None)
    elif is_dict(node) and "json_schema" in node:
        yield begin if _style(node) == "json" else None, node
    elif is_dict(node):
        text = node.get("begin")
        yield from find_schemas(
            node.get("content"), text if text and isinstance(text, str) else None
        )
        yield from find_schemas([node.get("elements"), node.get("tags")], None)


def _style(node: Format) -> str:
    return node.get("style", "json" if node["type"] == "json_schema" else "qwen_xml")


def _from_legacy(tag: Format) -> Format:
    tags = [
        {**structure, "content": {"type": "json_schema", "json_schema": structure["schema"]}}
        for structure in tag["structures"]
    ]
    return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}


class _TagTranslator:
    def __init__(self, grammar: LarkWriter) -> None:
        self._grammar = grammar

    def write(self, node: Format, ends: Sequence[str] = ()) -> Expr:
        """The format and then one of `ends`, which is how free text knows where to stop."""
        grammar, kind = self._grammar, node["type"]
        if kind == "sequence":
            return self._sequence(list(node["elements"]), ends)
        if kind == "or":
            return grammar.choice([self.write(element, ends) for element in node["elements"]])
        if kind == "triggered_tags":
            return self._triggered(node, ends)
        if kind == "any_text":
            _refuse(node, "max_tokens", "max_chars")
            return self._free_text([*node.get("excludes", []), *ends], ends)
        end = grammar.choice(map(grammar.sequence, ends)) if ends else ""
        return grammar.rule(grammar.sequence(self._closed(node), end))

    def _closed(self, node: Format) -> Expr:
        grammar, kind = self._grammar, node["type"]
        if kind == "const_string":
            return grammar.sequence(node["value"])
        if kind == "token":
            return self._token(node["token"])
        if kind == "regex":
            return regex(node["pattern"])
        if kind == "grammar" and node.get("syntax", "ebnf") == "ebnf":
            return lexemes.translate(grammar, node["grammar"])
        if kind in ("json_schema", "qwen_xml_parameter"):
            return self._schema(node, _style(node))
        if kind == "tag":
            return self._tag(node)
        if kind == "tags_with_separator":
            tag = grammar.choice([self._tag(tag) for tag in node["tags"]])
            more = repeat(grammar.sequence(node["separator"], tag))
            tags = tag if node.get("stop_after_first") else Expr(f"{tag} {more}")
            return tags if node.get("at_least_one") else optional(tags)
        if kind in _REPEATS:
            return repeat(self.write(node["content"]), *_REPEATS[kind])
        if kind == "repeat":
            low, high = int(node["min"]), int(node["max"])
            return repeat(self.write(node["content"]), low, None if high < 0 else high)
        raise InvalidRequest(f"the structural tag's format type {kind!r} is not supported")

    def _schema(self, node: Format, style: str) -> Expr:
        _refuse(node, "excludes")
        if style == "json":
            return json_value(self._grammar, node["json_schema"])
        if style not in _STYLES:
            raise InvalidRequest(f"the structural tag's schema style {style!r} is not supported")
        # xgrammar's styles let blank space surround the parameters, and its tags count on that.
        gap = Expr('"\\n"?')
        body = arguments(self._grammar, _STYLES[style], node["json_schema"])
        return self._grammar.sequence(gap, *body)

    def _token(self, token: int | str) -> Expr:
        return Expr(f"<[{token}]>") if isinstance(token, int) else self._grammar.sequence(token)

    def _tag(self, tag: Format, already_written: str = "") -> Expr:
        begin, end, sequence = tag["begin"], tag["end"], self._grammar.sequence
        begin = (
            self._token(begin["token"]) if is_dict(begin) else begin.removeprefix(already_written)
        )
        if is_dict(end):
            return sequence(begin, self.write(tag["content"]), self._token(end["token"]))
        ends = [end] if isinstance(end, str) else end
        if tag["content"].get("style", "json") != "json":
            ends = [text.lstrip("\n") for text in ends]  # each parameter ends its own line
        return sequence(begin, self.write(tag["content"], ends if any(ends) else ()))

    def _sequence(self, elements: list[Format], ends: Sequence[str]) -> Expr:
        parts: list[Expr] = []
        while len(elements) > 1:
            element, stop = elements.pop(0), ""
            if element["type"] in _FREE_TEXT:
                field = {"const_string": "value", "tag": "begin"}.get(elements[0]["type"], "")
                if not (stop := elements[0].get(field)) or not isinstance(stop, str):
                    raise InvalidRequest(
                        f"in a structural tag, {element['type']} must come last in its sequence, "
                        "or before a const_string or a tag"
                    )
                elements[0] = {**elements[0], field: ""}
            parts.append(self.write(element, [stop] if stop else ()))
        last = self.write(elements[0] if elements else {"type": "const_string", "value": ""}, ends)
        return self._grammar.rule(self._grammar.sequence(*parts, last))

    def _free_text(self, without: Sequence[str], ends: Sequence[str]) -> Expr:
        text = self._grammar.text([marker for marker in without if marker])
        if not ends:
            return text
        return self._grammar.choice(self._grammar.through(text, e) if e else text for e in ends)

    def _triggered(self, node: Format, ends: Sequence[str]) -> Expr:
        grammar, triggers = self._grammar, [trigger for trigger in node["triggers"] if trigger]
        without = [*triggers, *node.get("excludes", []), *ends]
        text = grammar.text([marker for marker in without if marker])
        options: list[str] = []
        for tag in node["tags"]:
            matching = [trigger for trigger in triggers if tag["begin"].startswith(trigger)]
            if not matching:
                raise InvalidRequest(f"no trigger of the structural tag begins {tag['begin']!r}")
            trigger = min(matching, key=len)
            options.append(f"{grammar.through(text, trigger)} {self._tag(tag, trigger)}")
        rest = self._free_text(without, ends)
        if not options:
            return rest
        after_text = grammar.choice(options)
        first = grammar.choice(map(self._tag, node["tags"])) if node.get("at_least_one") else None
        if not node.get("stop_after_first"):
            return grammar.rule(f"{first or EMPTY} {repeat(after_text)} {rest}")
        end = grammar.choice(map(grammar.sequence, ends or [""]))
        return grammar.rule(f"{first} {end}" if first else f"{after_text} {end} | {rest}")


def _refuse(node: Format, *fields: str) -> None:
    for field in fields:
        if node.get(field) not in (None, []):
            raise InvalidRequest(f"{field} in a structural tag's {node['type']} is not supported")
