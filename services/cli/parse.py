"""`enginebay parse`: the output parser on its own, from JSON lines to JSON lines."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import typer

from ...common.parsing import (
    CallEnd,
    Formats,
    OutputParser,
    WholeCalls,
    choose_formats,
)
from ...common.parsing.json_values import encodable

_OPTIONS = ("tool_format", "reasoning_format", "tool_parser", "reasoning_parser")
_TEMPLATE_FILES = (
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
)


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
    `reasoning_parser`, `prompt_tail` and `tools`. A bad line is reported, and the rest go on.
    """
    template = _chat_template(model) if model else None
    failed = False
    for number, line in enumerate(_lines(file), start=1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            case = _Case.read(text)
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
    for line in file:
        if line.startswith((b"\xff\xfe", b"\xfe\xff")):  # what PowerShell's `>` writes
            line = (line + file.read()).decode("utf-16", errors="replace").encode()
        yield from line.splitlines()


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON at column {error.colno} ({error.msg}); put one object on each line"
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8 text; save the file as UTF-8"
    return str(error)


@dataclass(frozen=True, slots=True)
class _Case:
    output: str
    prompt: str
    tools: list[dict[str, Any]]
    options: tuple[str | None, ...]

    @classmethod
    def read(cls, line: str) -> "_Case":
        fields = json.loads(line)
        if not isinstance(fields, dict) or not isinstance(fields.get("output"), str):
            raise ValueError('expected a JSON object whose "output" is a string')
        for key in ("prompt_tail", *_OPTIONS):
            if not isinstance(fields.get(key), str | None):
                raise ValueError(f'"{key}" must be a string or null')
        tools = fields.get("tools") or []
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise ValueError('"tools" must be a list of OpenAI tool objects')
        options = tuple(map(fields.get, _OPTIONS))
        return cls(fields["output"], fields.get("prompt_tail") or "", tools, options)


@lru_cache
def _formats(template: str | None, options: tuple[str | None, ...]) -> Formats:
    """Cached, so that each warning is given once."""
    named = dict(zip(_OPTIONS, options, strict=True))
    formats = choose_formats(template, has_response_template=False, **named)
    for note in formats.warnings + (formats.reasons if template else ()):
        typer.echo(note, err=True)
    return formats


def _run(case: _Case, formats: Formats, chunk: int) -> dict[str, Any]:
    parser = OutputParser(formats.tool, formats.reasoning, prompt=case.prompt, tools=case.tools)
    size = chunk or len(case.output) or 1
    starts = range(0, len(case.output), size)
    events = [event for start in starts for event in parser.feed(case.output[start : start + size])]
    events += parser.finish()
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
    """Reads the template's source by itself, as importing transformers takes seconds."""
    try:
        for path in _template_files(model):
            text = path.read_text("utf-8-sig")
            template = json.loads(text).get("chat_template") if path.suffix == ".json" else text
            if isinstance(template, list):
                named = {entry["name"]: entry["template"] for entry in template}
                template = named.get("tool_use") or named.get("default")
            if template:
                return template
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        message = f"{model} is not a model's folder or a hub id that can be read: {cause}"
        raise typer.BadParameter(message, param_hint="--model") from None
    message = f"{model} has no chat template; give tool_parser and reasoning_parser on each line"
    raise typer.BadParameter(message, param_hint="--model")


def _template_files(model: str) -> Iterator[Path]:
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download, try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(model, "tokenizer_config.json"), str):
            folder = Path(cached).parent
        else:
            folder = Path(snapshot_download(model, allow_patterns=list(_TEMPLATE_FILES)))
    return (folder / name for name in _TEMPLATE_FILES if (folder / name).is_file())
