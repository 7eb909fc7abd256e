"""Matches a row's spelling of a tag against the stream, and reads its placeholders."""

import re
from functools import lru_cache
from itertools import permutations

from ..formats.syntax import pieces
from ..stream.scanner import Reader, Scanner
from .tools import NAME, Tools

Fields = dict[str, str]

SELF_CLOSED = "/>"
"""Among the fields of a tag that closed itself, as `<invoke name="f"/>` does."""

_NAME_RUN = re.compile(r"[\w.:/-]*")
_KEY_RUNS = {end: re.compile(f"[^\\n<{end}]*") for end in "<>\"'"}
_UNQUOTED_RUN = re.compile(r"[^\s<>]*")
_ATTRIBUTE_PARTS = re.compile(r'(["=])|\s+')
_ATTRIBUTES = re.compile(r'(?: \w+="[^"]*"){2,}')


@lru_cache(maxsize=1024)
def _orders(spelling: str) -> tuple[str, ...]:
    """The spelling with its tag's attributes in each order, its own first."""
    if not (found := _ATTRIBUTES.search(spelling)):
        return (spelling,)
    before, after = spelling[: found.start()], spelling[found.end() :]
    return tuple(f"{before} {' '.join(order)}{after}" for order in permutations(found[0].split()))


@lru_cache(maxsize=1024)
def _parts(spelling: str) -> tuple[str, ...]:
    """Like `pieces`, but an attribute is split too, as models vary its quotes and blanks."""
    parts: list[str] = []
    for piece in pieces(spelling):
        parts += filter(None, _ATTRIBUTE_PARTS.split(piece)) if '"' in piece else [piece]
    return tuple(parts)


def without_attributes(marker: str) -> str:
    """The start of a tag, up to where its attributes may come in any order."""
    return marker.rpartition(" ")[0] if marker.endswith('="') else marker


class SpellingMatcher:
    def __init__(self, scanner: Scanner, tools: Tools) -> None:
        self._scanner = scanner
        self._odd_names = tools.odd_names

    def match(self, spelling: str) -> Reader[Fields | None]:
        """Consumes a spelling and returns its placeholders' values, or consumes nothing."""
        for order in _orders(spelling):
            if (fields := (yield from self._match_parts(_parts(order)))) is not None:
                return fields
        return None

    def _match_parts(self, parts: tuple[str, ...]) -> Reader[Fields | None]:
        scanner = self._scanner
        start, quote = scanner.offset, ""
        fields: Fields = {}
        for index, part in enumerate(parts):
            yield from scanner.skip_blanks()
            if part == '"':
                quote = yield from scanner.accept('"', "'")
                continue
            if part == "{key}":
                run = _KEY_RUNS.get(quote or parts[index + 1][0].replace('"', ""), _UNQUOTED_RUN)
                value = (yield from scanner.word(run)).rstrip()
            elif part == "{stated}":
                value = yield from scanner.word(_KEY_RUNS["<"])
            elif part.startswith("{"):
                value = yield from self._identifier()
            elif part == ">" and (yield from scanner.accept(SELF_CLOSED)):
                part = value = SELF_CLOSED
            else:
                value = yield from scanner.accept(part)
            if not value:
                scanner.rewind(start)
                return None
            fields[part.strip("{}")] = value
        return fields

    def ahead(self, spelling: str) -> Reader[Fields | None]:
        start = self._scanner.offset
        fields = yield from self.match(spelling)
        self._scanner.rewind(start)
        return fields

    def _identifier(self) -> Reader[str]:
        scanner = self._scanner
        if odd_name := (yield from scanner.accept(*self._odd_names)):
            return odd_name
        word = yield from scanner.word(_NAME_RUN)
        if word.endswith("/") and (yield from scanner.peek()) == ">":
            scanner.rewind(scanner.offset - 1)
            word = word[:-1]
        return word if NAME.fullmatch(word) else ""
