"""Validates finished output against the schemas that its grammar enforced only in part."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..errors import SchemaViolation
from ..parsing import Content, Event, ToolCall, WholeCalls
from ..parsing.prefill import Parser


@dataclass(slots=True)
class OutputSchemas:
    """Canonical schemas as JSON text, by where in the output their values stand."""

    answer: str | None = None
    calls: dict[str, str] = field(default_factory=dict[str, str])
    """By the tool's name."""
    tags: dict[str, str] = field(default_factory=dict[str, str])
    """By the text that begins a structural tag."""

    def __bool__(self) -> bool:
        return bool(self.answer or self.calls or self.tags)


@dataclass(frozen=True, slots=True)
class Check:
    subject: str
    schema: str
    text: str
    after: str = ""
    """If set, a value follows each place where `text` has this. If not, `text` is the value."""


class OutputWatcher:
    """Follows one sequence, and hands out a check for each value as soon as it is whole."""

    def __init__(self, schemas: OutputSchemas, parser: Parser | None) -> None:
        """`parser` finds the answer after the thinking block, in output that comes unparsed."""
        self._schemas = schemas
        self._parser = parser
        self._calls = WholeCalls()
        self._text: list[str] = []
        self._answer: list[str] = []

    def feed(self, text: str, events: list[Event] | None, is_last: bool) -> list[Check]:
        if events is None and self._parser:
            events = self._parser.feed(text) + (self._parser.finish() if is_last else [])
        self._text.append(text)
        checks: list[Check] = []
        for event in self._calls.push([Content(text)] if events is None else events):
            if isinstance(event, Content):
                self._answer.append(event.text)
            elif isinstance(event, ToolCall) and (schema := self._schemas.calls.get(event.name)):
                checks.append(Check(f"the call to {event.name!r}", schema, event.arguments))
        if is_last:
            if schema := self._schemas.answer:
                checks.append(Check("the answer", schema, "".join(self._answer).strip()))
            whole = "".join(self._text)
            for begin, schema in self._schemas.tags.items():
                if begin in whole:
                    checks.append(Check(f"the tag {begin!r}", schema, whole, begin))
        return checks


def run_checks(checks: list[Check]) -> None:
    """Raises `SchemaViolation`. A schema can make this slow, so it belongs in the worker."""
    for check in checks:
        validator = build_validator(json.loads(check.schema))
        for value in _values(check):
            if error := next(validator.iter_errors(value), None):
                path = "".join(f"/{step}" for step in error.instance_path) or "the top"
                raise SchemaViolation(
                    f"{check.subject} breaks the schema's {error.schema_path[-1]} at {path[:200]}: "
                    f"{error.message[:300]}. A grammar cannot enforce that rule while the model "
                    "writes; state it in the prompt too, and try again"
                )


def build_validator(schema: dict[str, Any]) -> Any:
    """Takes a canonical schema, which has no remote reference. Raises `ValueError` on a bad one."""
    import jsonschema_rs  # Only the worker needs its 17 MB.

    try:
        return jsonschema_rs.Draft202012Validator(schema, validate_formats=True)
    except jsonschema_rs.ValidationError as error:
        raise ValueError(error.message[:300]) from None


def _values(check: Check) -> Iterator[Any]:
    """The grammar ensures JSON, so other text was cut short, as the finish reason then says."""
    for text in check.text.split(check.after)[1:] if check.after else [check.text]:
        try:
            yield json.JSONDecoder().raw_decode(text)[0]
        except ValueError:
            continue
