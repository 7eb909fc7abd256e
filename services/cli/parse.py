"""`enginebay parse`: the output parser on its own, from JSON lines to JSON lines."""

import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, cast

import typer

from ...common.chat.sandbox import compile_template
from ...common.chat.source import read_template, split_template
from ...common.chat.template import ChatTemplate
from ...common.errors import LoadError
from ...common.parsing import (
    CallEnd,
    Formats,
    OutputParser,
    WholeCalls,
    choose_formats,
)
from ...common.parsing.arguments.json_values import encodable

_OPTIONS = ("tool_format", "reasoning_format", "tool_parser", "reasoning_parser")
_NO_TOKENS = {"bos_token": "", "eos_token": ""}


def parse(
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(help="JSON lines to read; - is standard input.")
    ] = "-",  # pyright: ignore[reportArgumentType]
    chunk: Annotated[
        int, typer.Option(min=0, help="Feed this many characters at a time; 0 is all at once.")
    ] = 0,
    model: Annotated[
        str | None, typer.Option(help="Detect the formats from this folder or hub id.")
    ] = None,
) -> None:
    """Split model output into content, reasoning and tool calls.

    Each input line is a JSON object with `output` and, if needed, `tool_parser`,
    `reasoning_parser`, `prompt_tail`, `tools` and `finish_reason`. A bad line is reported, and
    the rest go on.
    """
    template = _chat_template(model) if model else None
    failed = False
    for number, line in enumerate(_lines(file), start=1):
        try:
            if not line:
                continue
            case = _Case.read(line)
        except (ValueError, RecursionError) as error:
            typer.echo(f"line {number}: {_explain(error)}", err=True)
            failed = True
            continue
        result = _run(case, _formats(template, case.options), chunk)
        sys.stdout.buffer.write(encodable(json.dumps(result, ensure_ascii=False)).encode() + b"\n")
        sys.stdout.buffer.flush()
    if failed:
        raise typer.Exit(1)


def _lines(file: typer.FileBinaryRead) -> Iterator[bytes]:
    """Each line, stripped, for `json.loads`. Windows PowerShell's `>` writes UTF-16.

    `json.loads` reads that too, but lines must be split first, so its own detection is called here.
    """
    reader = cast(io.BufferedReader, file)
    encoding = json.detect_encoding(reader.peek(4))
    try:
        # Bytes that are not text pass through, so that they fail their own line and no other.
        for line in io.TextIOWrapper(reader, encoding, errors="surrogateescape"):
            yield line.strip().encode(errors="surrogateescape")
    except UnicodeError as error:
        typer.echo(f"the rest of the input is {_explain(error)}", err=True)
        raise typer.Exit(1) from None


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON at column {error.colno} ({error.msg}); put one object on each line"
    if isinstance(error, UnicodeError):
        return "not UTF-8 text; save the file as UTF-8"
    return str(error)


@dataclass(frozen=True, slots=True)
class _Case:
    output: str
    prompt: str
    tools: list[dict[str, Any]]
    options: tuple[str | None, ...]
    finish_reason: str | None

    @classmethod
    def read(cls, line: bytes) -> "_Case":
        fields = json.loads(line)
        if not isinstance(fields, dict) or not isinstance(fields.get("output"), str):
            raise ValueError('expected a JSON object whose "output" is a string')
        for key in ("prompt_tail", *_OPTIONS):
            if not isinstance(fields.get(key), str | None):
                raise ValueError(f'"{key}" must be a string or null')
        tools = fields.get("tools") or []
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise ValueError('"tools" must be a list of OpenAI tool objects')
        if (reason := fields.get("finish_reason")) not in ("stop", "length", None):
            raise ValueError('"finish_reason" must be "stop", "length" or null')
        options = tuple(map(fields.get, _OPTIONS))
        return cls(fields["output"], fields.get("prompt_tail") or "", tools, options, reason)


@lru_cache
def _formats(template: str | None, options: tuple[str | None, ...]) -> Formats:
    """Cached, so that each warning is given once."""
    named: dict[str, Any] = dict(zip(_OPTIONS, options, strict=True))
    formats = (
        ChatTemplate(template, _NO_TOKENS, **named).formats
        if template
        else choose_formats(None, **named)
    )
    for note in formats.warnings + (formats.reasons if template else ()):
        typer.echo(note, err=True)
    return formats


def _run(case: _Case, formats: Formats, chunk: int) -> dict[str, Any]:
    parser = OutputParser(formats.tool, formats.reasoning, prompt=case.prompt, tools=case.tools)
    size = chunk or len(case.output) or 1
    starts = range(0, len(case.output), size)
    events = [event for start in starts for event in parser.feed(case.output[start : start + size])]
    events += parser.finish(case.finish_reason)
    folded = WholeCalls().fold(events)
    return {
        "content": folded.content,
        "reasoning": folded.reasoning,
        "tool_calls": [
            {"name": call.name, "arguments": json.loads(call.arguments)} for call in folded.calls
        ],
        "deltas": sum(not isinstance(event, CallEnd) for event in events),
    }


def _chat_template(model: str) -> str:
    """The template from which `serve` would detect this model's formats."""
    from ...common.config.hub import locate_model
    from ...common.gguf.header import read_header
    from ...common.gguf.tokenizer.vocabulary import chat_templates

    try:
        path = locate_model(model, weights=False)
        source = read_template(path) if path.is_dir() else chat_templates(read_header(path))
        compile_template(with_tools := split_template(source or "")[1])
    except (LoadError, OSError) as error:
        raise typer.BadParameter(str(error), param_hint="--model") from None
    if not source:
        message = (
            f"{model} has no chat template; give tool_parser and reasoning_parser on each line"
        )
        raise typer.BadParameter(message, param_hint="--model")
    return with_tools
