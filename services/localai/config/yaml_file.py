"""Reads YAML as LocalAI's Go library does, and remembers the line of every value.

Go reads a scalar by the type of the field that it fills: `name: 007` is text, `no` is a word
unless a boolean is wanted. So this works on the node tree, not on PyYAML's guesses.
"""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import yaml
from yaml.reader import ReaderError

from ....common.config.options import BOOLEANS
from ....common.errors import LoadError

NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
MAX_DEPTH = 64
TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep; flatten it"
MAX_BYTES = 4_000_000
VALUE_BYTES = 40
"""What each value counts for, besides its text."""
MAX_QUOTED = 200
TRUTH = BOOLEANS | {"y": True, "n": False}
TRUTH_IN_GO = re.compile(r"true|True|TRUE|false|False|FALSE")
OLD_TRUTH_IN_GO = re.compile(r"[yYnN]|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
INTEGER = re.compile(r"[-+]?([0-9]+|0x[0-9a-f]+|0o[0-7]+|0b[01]+)", re.IGNORECASE)
OLD_OCTAL = re.compile(r"[-+]?0[0-7]+")
DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)(e[-+]?[0-9]+)?", re.IGNORECASE)
# What a word processor or a web page leaves in pasted text. YAML takes it for part of a word,
# so `backend: vllm` would silently name another backend.
PASTED = re.compile(r"^[^\S \t\n]|^[\u200b\ufeff“”‘’]|[^\S \t\n]\Z|[\u200b\ufeff]\Z")


@dataclass(frozen=True, slots=True)
class Faults:
    """What Enginebay and LocalAI read differently. How much that matters depends on the caller."""

    refused: set[str] = field(default_factory=set)
    """The meaning is plain, but LocalAI refuses the whole file."""
    misread: set[str] = field(default_factory=set)
    """LocalAI says nothing, and does other than its author meant."""


@dataclass(frozen=True, slots=True)
class Value:
    """One node, which raises a `LoadError` with its line if it is not what the caller asks for."""

    path: Path
    key: str
    line: int
    node: yaml.Node
    depth: int = 0
    faults: Faults = field(default_factory=Faults)
    """Shared with the values inside this one, and filled as they are read."""

    def at(self, message: str) -> str:
        return f"{self.path}, line {self.line}: {message}"

    def fail(self, message: str) -> NoReturn:
        raise LoadError(self.at(message))

    def note_refused(self, fix: str) -> None:
        message = f"LocalAI itself refuses a file with {self.key} in this form; {fix}"
        self.faults.refused.add(self.at(message))

    def note_misread(self, message: str) -> None:
        self.faults.misread.add(self.at(message))

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_null(self) -> bool:
        return self.node.tag == NULL

    def mapping(self) -> dict[str, "Value"]:
        if not self.is_mapping:
            self.fail(f"{self.key or 'the file'} must be a mapping, of `key: value` lines")
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, node in self.node.value:
            name = self._child(key_node, "a key").text()
            value = self._child(node, f"{self.key}.{name}".lstrip(".")[:MAX_QUOTED], key_node)
            if key_node.tag == MERGE:
                for source in value.items() if value.is_list else [value]:
                    merged = self._child(source.node, self.key).mapping() | merged
            elif name in own:
                value.fail(f"{value.key} is already set on line {own[name].line}; keep one")
            else:
                own[name] = value
        return merged | own

    def find(self, key: str) -> "Value | None":
        """The value at a path such as `source.repo`, if it is set."""
        name, _, rest = key.partition(".")
        value = self.mapping().get(name) if self.is_mapping else None
        if value is None or value.is_null:
            return None
        return value.find(rest) if rest else value

    def text_of(self, key: str) -> str:
        return value.text() if (value := self.find(key)) else ""

    def items(self) -> list["Value"]:
        if not self.is_list:
            self.fail(f"{self.key} must be a list: start each entry with `- `, or write [a, b]")
        return [self._child(node, self.key) for node in self.node.value]

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            self.fail(f"{self.key} must be one value; put it in quotes if it has `: ` or brackets")
        text = self.node.value
        if not self.is_quoted and (found := PASTED.search(text)):
            self.fail(
                f"{text!r} has the character U+{ord(found[0]):04X}; "
                "retype it with plain spaces and straight quotes"
            )
        return "" if self.is_null else text

    def boolean(self) -> bool:
        text = self.text()
        if (value := TRUTH.get(text.strip().lower())) is None:
            self.fail(f"{self.key} must be true or false, not {text!r}")
        is_plain = TRUTH_IN_GO.fullmatch(text) and not self.is_quoted
        if not (is_plain or OLD_TRUTH_IN_GO.fullmatch(text)):
            self.note_refused(f"write {str(value).lower()}, without quotes")
        return value

    def number(self) -> float:
        if (value := _read_number(self.text().strip())) is None:
            self.fail(f"{self.key} must be a number such as 4096 or 0.9, not {self.text()!r}")
        if self.is_quoted:
            self.note_refused("remove the quotes")
        return value

    def integer(self) -> int:
        value = self.number()
        # 8.192 is more likely a thousands separator than a fraction, and 8.000 may be either.
        problem = f"{self.key} must be a whole number below 2^31, not {self.text()!r}"
        if abs(value) >= 2**31:
            self.fail(problem)
        if value != int(value) or re.search(r"\.000$", self.text()):
            self.note_misread(problem)  # Go drops the fraction.
        return int(value)

    def json(self) -> Any:
        """The value as JSON data, for a field that has no fixed type, such as `engine_args`."""
        if self.is_mapping:
            return {name: value.json() for name, value in self.mapping().items()}
        if self.is_list:
            return [item.json() for item in self.items()]
        text = self.text()
        if self.is_null:
            return None
        if self.is_quoted:
            return text
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        return text if (number := _read_number(text)) is None else number

    @property
    def is_quoted(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and bool(self.node.style)

    def _child(self, node: yaml.Node, key: str, at: yaml.Node | None = None) -> "Value":
        if self.depth == MAX_DEPTH:
            self.fail(TOO_DEEP)
        line = (at or node).start_mark.line + 1
        return replace(self, key=key, line=line, node=node, depth=self.depth + 1)


def read_yaml(path: Path) -> list[Value]:
    """The file's documents, of which there are none if it has nothing but comments."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise LoadError(f"{path} has over {MAX_BYTES:,} bytes; name a model's YAML")
    return _parse(data, path)


def read_nested_yaml(value: Value) -> list[Value]:
    """The documents in a block of text, with the line numbers that they have in the file."""
    return _parse(b"\n" * value.line + value.text().encode(), value.path)


def _parse(data: bytes, path: Path) -> list[Value]:
    """With libyaml, of which Go's parser is a port. PyYAML's own refuses tabs between tokens."""
    try:
        _check_size(data, path)
        nodes = [node for node in yaml.compose_all(data, yaml.CSafeLoader) if node.tag != NULL]
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise LoadError(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise LoadError(_describe(error, path, data)) from None
    return [Value(path, "", node.start_mark.line + 1, node) for node in nodes]


def _check_size(data: bytes, path: Path) -> None:
    """An alias counts each time that it is used, since a few lines of them can spell gigabytes."""
    total = 0
    sizes: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = VALUE_BYTES + len(event.value.encode())
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, total))
            sizes[event.anchor] = MAX_BYTES  # If it holds itself, it has no end.
            total += VALUE_BYTES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[anchor] = total - start
        if len(unfinished) > MAX_DEPTH:
            raise LoadError(f"{path}, line {event.start_mark.line + 1}: {TOO_DEEP}")
        if total > MAX_BYTES:
            raise LoadError(
                f"{path}, line {event.start_mark.line + 1}: written out, the file has over "
                f"{MAX_BYTES:,} bytes; look for an alias that holds itself or is often repeated"
            )


def _describe(error: yaml.MarkedYAMLError, path: Path, data: bytes) -> str:
    # After a missing colon or quote, the parser gives up some lines below the mistake.
    is_earlier = any(word in (error.context or "") for word in ("simple key", "quoted", "flow"))
    mark = error.context_mark if is_earlier else error.problem_mark
    lines = data.splitlines()
    index = min(mark.line if mark else 0, len(lines) - 1)
    around = b"\n".join(line[:MAX_QUOTED] for line in lines[max(index - 1, 0) : index + 1])
    shown = around.decode(errors="replace")  # Its repr shows odd spaces.
    return (
        f"{path}, line {index + 1}: {shown!r} is not valid YAML ({error.problem}); indent with "
        "plain spaces and no tabs, and check the quotes and the space after each colon"
    )


def _read_number(text: str) -> int | float | None:
    digits = text[:1] + text[1:].replace("_", "")
    if len(digits) > 100:
        return None
    if OLD_OCTAL.fullmatch(digits):
        return int(digits, 8)
    if INTEGER.fullmatch(digits):
        return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)
    if DECIMAL.fullmatch(digits) and math.isfinite(value := float(digits)):
        # Go writes a whole float to JSON without a fraction, so engines see 1e9 as an integer.
        return int(value) if value.is_integer() and abs(value) < 1e21 else value
    return None
