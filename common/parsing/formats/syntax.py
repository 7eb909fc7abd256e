"""The shape of a row in the table of formats.

A row spells each part exactly as the model's template writes it. Grammars use that spelling as it
is; the parser lets blank space vary around every marker. Placeholders:

    {name}     the tool's name           {key}      a parameter's name
    {id}       a call id                 {string}   "true" if the value is text, "false" for JSON
    {header}   Kimi's functions.NAME:N   {suffix}   what a checkpoint appends to its tags
    {counter}  1 for the first call      {type}     the value's JSON type
    {stated}   a remark, ignored
"""

import re
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar, cast


@dataclass(frozen=True, slots=True)
class Envelope:
    """One JSON object holds the name and the arguments."""

    name_key: str | None = "name"  # None: the name is the object's only key
    arguments_key: str = "arguments"
    counter_key: str | None = None  # written first, and ignored when read


@dataclass(frozen=True, slots=True)
class JsonObject:
    """A JSON object of arguments follows the head."""


@dataclass(frozen=True, slots=True)
class Tagged:
    """Each argument is `before`, a raw value, then `after`."""

    before: str
    after: str
    trims_newline: bool = False
    variants: tuple[str, ...] = ()  # other spellings of `before`, read but never written
    allows_cdata: bool = False


CDATA_OPEN, CDATA_CLOSE = "<![CDATA[", "]]>"
MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True, slots=True)
class Elements:
    """`<key>value</key>`, nested for objects and lists, with `prefix` before every tag."""

    prefix: str


@dataclass(frozen=True, slots=True)
class PythonLiterals:
    """`(key=literal, ...)`"""

    json_spelling: bool = False


@dataclass(frozen=True, slots=True)
class GemmaLiterals:
    """`{key:value,...}`, with raw strings between two `quote` tokens."""

    quote: str


Arguments = Envelope | JsonObject | Tagged | Elements | PythonLiterals | GemmaLiterals


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """open (head arguments tail) [between (head arguments tail)]... close"""

    open: str
    arguments: Arguments
    head: str = ""
    tail: str = ""
    between: str | None = None  # None: every call has its own `open` and `close`
    close: str = ""
    joiner: str = ""  # between two such blocks
    address: str = ""  # the header of a call's message, in a format with channels
    bare: bool = False  # has no marker: counts only at the start, and only for offered tools
    open_optional: bool = False  # the head of an offered tool is a call even without `open`
    hints: tuple[str, ...] = ()  # text in a template or a parser name that speaks for this dialect


@dataclass(frozen=True, slots=True)
class Channels:
    """A turn is a series of messages. Each is `start`, a header, a body and one of `ends`."""

    start: str
    ends: tuple[str, ...]  # the first is written when another message follows
    thinking: str  # the header of reasoning
    answer: str  # the header of content
    call_kinds: tuple[str, ...] = ()  # markers that end a header and also open a call

    @property
    def header_ends(self) -> tuple[str, str]:
        return pieces(self.thinking)[-1], pieces(self.answer)[-1]


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """Every dialect is read. The first is the one that a grammar makes the model write."""

    name: str
    dialects: tuple[CallSyntax, ...]
    stop_markers: tuple[str, ...] = ()
    channels: Channels | None = None

    def preferring(self, evidence: str) -> "ToolFormat":
        """Puts first the dialect that a template or a parser name speaks for."""
        ranked = sorted(self.dialects, key=lambda d: -sum(hint in evidence for hint in d.hints))
        return replace(self, dialects=tuple(ranked))


@dataclass(frozen=True, slots=True)
class ReasoningBlock:
    open: str
    close: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    name: str
    blocks: tuple[ReasoningBlock, ...]
    wrappers: tuple[tuple[str, str], ...] = ()  # around the answer; dropped
    channels: Channels | None = None

    def opened_by(self, prompt: str) -> ReasoningBlock | None:
        end = prompt.rstrip()
        return next((block for block in self.blocks if end.endswith(block.open)), None)

    def block_starting(self, text: str) -> ReasoningBlock | None:
        start = text.lstrip()
        return next((block for block in self.blocks if start.startswith(block.open)), None)

    def closed_by(self, prompt: str) -> bool:
        end = prompt.rstrip()
        return any(end.endswith(block.close) for block in self.blocks)


_BOUNDARY = re.compile(
    r"""
    (\{\w+\}) | \n | (?<=\])(?=\[)
    # After or before a tag. Kimi K3 and MiniMax M3 build one marker from several such tokens.
    | (?<=>) (?<!<\|open\|>) (?<!<\|close\|>) (?<!\[>) (?!>)
    | (?=<) (?!<\|sep\|>) (?!<\]) (?<!\[>\[)
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=1024)
def pieces(spelling: str) -> tuple[str, ...]:
    """The markers and placeholders of a spelling: blank space may come between any two."""
    return tuple(part.strip() for part in _BOUNDARY.split(spelling) if part and part.strip())


def marker_of(spelling: str) -> str:
    """The marker that a spelling starts with, or "" if it starts with none."""
    parts = pieces(spelling)
    return parts[0] if parts and not parts[0].startswith("{") else ""


def channels_of(*rows: ToolFormat | ReasoningFormat | None) -> Channels | None:
    return next((row.channels for row in rows if row and row.channels), None)


Row = TypeVar("Row", ToolFormat, ReasoningFormat)
_SUFFIXED_TAG = re.compile(r"<(?:/?think|｜hy_\w+)(:[\w.-]{1,32})?｜?>")
_PROMPT_TAIL = 256


def for_prompt(row: Row, prompt: str) -> Row:
    """Fills in `{suffix}` from the last tag of the generation prompt."""
    suffixes = _SUFFIXED_TAG.findall(prompt[-_PROMPT_TAIL:])
    return _with_suffix(row, suffixes[-1] if suffixes else "")


@lru_cache(maxsize=512)
def _with_suffix(part: Any, suffix: str) -> Any:
    if isinstance(part, str):
        return part.replace("{suffix}", suffix)
    if isinstance(part, tuple):
        return tuple(_with_suffix(item, suffix) for item in cast(tuple[Any, ...], part))
    if is_dataclass(part) and not isinstance(part, type):
        filled = {f.name: _with_suffix(getattr(part, f.name), suffix) for f in fields(part)}
        return replace(part, **filled)
    return part
