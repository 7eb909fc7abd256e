"""Tests formats on a call that the chat template itself has rendered."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .arguments.tools import decode_object
from .formats.syntax import CallSyntax, ToolFormat, for_prompt, marker_of
from .parser import OutputParser
from .stream.whole import WholeCalls


@dataclass(frozen=True, slots=True)
class Sample:
    prompt: str
    text: str
    """The assistant's turn, and what follows it. It is empty if the template renders no calls."""
    tool: Mapping[str, Any]
    arguments: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Fit:
    format: ToolFormat
    """With the dialect that reads the sample first."""
    is_exact: bool
    """False if the template changes the values, as one that quotes every number does."""
    num_unread: int


def best_fit(sample: Sample, rows: Iterable[ToolFormat]) -> Fit | None:
    """The format that reads the most of the sample as markup. Among equals, the earliest."""
    fits = (fit for row in rows for dialect in row.dialects if (fit := _fit(sample, row, dialect)))
    return min(fits, key=lambda fit: (not fit.is_exact, fit.num_unread), default=None)


def _fit(sample: Sample, row: ToolFormat, dialect: CallSyntax) -> Fit | None:
    alone = ToolFormat(row.name, (dialect,), channels=row.channels)
    marker = marker_of(dialect.open)
    if "{suffix}" in dialect.open:
        marker = marker_of(for_prompt(alone, sample.prompt).dialects[0].open)
    if marker not in sample.text:
        return None
    parser = OutputParser(alone, None, prompt=sample.prompt, tools=[sample.tool])
    folded = WholeCalls().fold(parser.feed(sample.text) + parser.finish())
    if [call.name for call in folded.calls] != [sample.tool["function"]["name"]]:
        return None
    arguments = decode_object(folded.calls[0].arguments) or {}
    if arguments.keys() != sample.arguments.keys():
        return None
    first = replace(row, dialects=(dialect, *(d for d in row.dialects if d != dialect)))
    return Fit(first, arguments == sample.arguments, len(folded.content.strip()))
