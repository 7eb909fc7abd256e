"""Reads YAML as LocalAI's Go library does, and remembers the line of every value.

Go reads a scalar by the type of the field that it fills: `name: 007` is text, `no` is a word
unless a boolean is wanted. So this works on the node tree, not on PyYAML's guesses.
"""

import logging
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import yaml
from yaml.reader import ReaderError

from ...common.config.options import BOOLEANS
from ...common.errors import LoadError

log = logging.getLogger(__name__)

# libyaml, of which Go's parser is a port, takes tabs between tokens; PyYAML's own does not.
LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
MAX_DEPTH = 64
MAX_VALUES = 100_000
TRUTH = BOOLEANS | {"y": True, "n": False}
TRUTH_IN_GO = re.compile(r"true|True|TRUE|false|False|FALSE")
OLD_TRUTH_IN_GO = re.compile(r"[yYnN]|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
INTEGER = re.compile(r"[-+]?([0-9]+|0x[0-9a-f]+|0o[0-7]+|0b[01]+)", re.IGNORECASE)
OLD_OCTAL = re.compile(r"[-+]?0[0-7]+")
DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)(e[-+]?[0-9]+)?", re.IGNORECASE)
# What a word processor or a web page leaves in pasted text. YAML takes it for part of a word.
PASTED = re.compile(r"^[^\S \t\n]|^[\u200b\ufeff“”‘’]|[^\S \t\n]\Z|[\u200b\ufeff]\Z")


@dataclass(frozen=True, slots=True)
class Value:
    """One node, which raises a `LoadError` with its line if it is not what the caller asks for."""

    path: Path
    key: str
    line: int
    node: yaml.Node
    depth: int = 0
    is_for_localai: bool = False
    """Whether LocalAI will read the file, so that its verdict counts, and not Enginebay's."""

    def fail(self, message: str) -> NoReturn:
        raise LoadError(f"{self.path}, line {self.line}: {message}")

    def warn(self, message: str) -> None:
        log.warning("%s, line %d: %s", self.path, self.line, message)

    def warn_of_go(self, fix: str) -> None:
        """Report what Enginebay reads, and LocalAI refuses."""
        report = self.fail if self.is_for_localai else self.warn
        report(f"LocalAI itself refuses a file with {self.key} in this form; {fix}")

    def fail_unlike_go(self, message: str) -> None:
        """Report a mistake that LocalAI passes over in silence."""
        (self.warn if self.is_for_localai else self.fail)(message)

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
            value = self._child(node, f"{self.key}.{name}".lstrip("."), key_node)
            if key_node.tag == MERGE:
                for source in value.items() if value.is_list else [value]:
                    merged = self._child(source.node, self.key).mapping() | merged
            elif name in own:
                value.fail(f"{value.key} is already set on line {own[name].line}; keep one")
            else:
                own[name] = value
        return merged | own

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
            self.warn_of_go(f"write {str(value).lower()}, without quotes")
        return value

    def number(self) -> float:
        if (value := _read_number(self.text().strip())) is None:
            self.fail(f"{self.key} must be a number such as 4096 or 0.9, not {self.text()!r}")
        if self.is_quoted:
            self.warn_of_go("remove the quotes")
        return value

    def integer(self) -> int:
        value = self.number()
        # 8.192 is more likely a thousands separator than a fraction, and 8.000 may be either.
        problem = f"{self.key} must be a whole number below 2^31, not {self.text()!r}"
        if abs(value) >= 2**31:
            self.fail(problem)
        if value != int(value) or re.search(r"\.000$", self.text()):
            self.fail_unlike_go(problem)  # Go drops the fraction.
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
            self.fail(f"this is nested over {MAX_DEPTH} levels deep; flatten it")
        line = (at or node).start_mark.line + 1
        return replace(self, key=key, line=line, node=node, depth=self.depth + 1)


def read_yaml(path: Path, *, is_for_localai: bool = False) -> list[Value]:
    """The file's documents, of which there are none if it has nothing but comments."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    return _parse(data, path, is_for_localai)


def read_nested_yaml(value: Value) -> list[Value]:
    """The documents in a block of text, with the line numbers that they have in the file."""
    return _parse(b"\n" * value.line + value.text().encode(), value.path, value.is_for_localai)


def _parse(data: bytes, path: Path, is_for_localai: bool) -> list[Value]:
    try:
        nodes = [node for node in yaml.compose_all(data, LOADER) if node.tag != NULL]
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise LoadError(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise LoadError(_describe(error, path, data)) from None
    _check_size(nodes, path)
    return [
        Value(path, "", node.start_mark.line + 1, node, is_for_localai=is_for_localai)
        for node in nodes
    ]


def _check_size(documents: list[yaml.Node], path: Path) -> None:
    """An alias counts each time that it is used, since a few lines of them can spell billions."""
    seen = list(documents)
    for node in seen:
        if isinstance(node, yaml.MappingNode):
            seen += (value for _, value in node.value)
        elif isinstance(node, yaml.SequenceNode):
            seen += node.value
        if len(seen) > MAX_VALUES:
            raise LoadError(
                f"{path}, line {node.start_mark.line + 1}: the file has over {MAX_VALUES:,} "
                "values; split it, or look for an alias that holds itself or repeats other aliases"
            )


def _describe(error: yaml.MarkedYAMLError, path: Path, data: bytes) -> str:
    # After a missing colon or quote, the parser gives up some lines below the mistake.
    is_earlier = any(word in (error.context or "") for word in ("simple key", "quoted", "flow"))
    mark = error.context_mark if is_earlier else error.problem_mark
    lines = data.splitlines()
    index = min(mark.line if mark else 0, len(lines) - 1)
    if re.match(rb" *\t", lines[index]):
        return f"{path}, line {index + 1}: YAML cannot be indented with tabs; use spaces"
    if "\xa0".encode() in b"".join(lines[max(index - 1, 0) : index + 1]):
        where = f"{path}, line {index + 1}"
        return f"{where}: a no-break space (U+00A0) is here or just above; retype it as a space"
    return (
        f"{path}, line {index + 1}: this is not valid YAML ({error.problem}); check the "
        "indentation, the quotes and the space after each colon, here and on the line above"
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
