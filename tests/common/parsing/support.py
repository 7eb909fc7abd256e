"""Runs the parser, and writes calls the way a model would."""

import json
import random
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from enginebay.common.parsing import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    Content,
    OutputParser,
    Reasoning,
    WholeCalls,
    choose_formats,
)
from enginebay.common.parsing.formats.syntax import for_prompt
from enginebay.common.parsing.writing import write_calls

# Model-labelled: the expected answers were written from the formats' rules, not by running models.
CASES, SLIPS = (
    [json.loads(line) for line in Path(__file__).with_name(name).read_bytes().splitlines()]
    for name in ("cases.jsonl", "slips.jsonl")
)
DIALECTS = {
    f"{name}-{index}": (name, dialect)
    for name, row in TOOL_FORMATS.items()
    for index, dialect in enumerate(for_prompt(row, "").dialects)
}


def tool(name, /, strict=False, required=(), **properties):
    properties = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


TOOLS = [
    tool("forecast", town="string", days="integer"),
    tool("save", text="string"),
    tool("clock"),
]


@dataclass
class Result:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    ids: list = field(default_factory=list, compare=False)


def collect(parser, chunks, finish_reason=None):
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    events += parser.finish(finish_reason)
    result = Result()
    for item in WholeCalls().push(events):
        if isinstance(item, Content):
            result.content += item.text
        elif isinstance(item, Reasoning):
            result.reasoning += item.text
        else:
            assert item.index == len(result.calls)
            result.calls.append((item.name, json.loads(item.arguments.encode())))
            result.ids.append(item.id)
    return result


def make_parser(tool_format=None, reasoning=None, prompt="", tools=TOOLS):
    rows = TOOL_FORMATS.get(tool_format), REASONING_FORMATS.get(reasoning)
    return OutputParser(*rows, prompt=prompt, tools=tools)


def parse(text, *args, finish_reason=None, **kwargs):
    """Parses `text` whole, and checks that one character at a time gives the same."""
    result = collect(make_parser(*args, **kwargs), [text], finish_reason)
    assert collect(make_parser(*args, **kwargs), text, finish_reason) == result
    return result


def run_case(case, chunks, finish_reason=None):
    formats = choose_formats(
        None, tool_parser=case["tool_parser"], reasoning_parser=case["reasoning_parser"]
    )
    assert not formats.warnings
    prompt, tools = case["prompt_tail"], case["tools"]
    return collect(
        OutputParser(formats.tool, formats.reasoning, prompt=prompt, tools=tools),
        chunks,
        finish_reason,
    )


def random_chunks(text, seed):
    rng = random.Random(seed)
    cuts = sorted(rng.randint(0, len(text)) for _ in range(len(text) // rng.randint(2, 9)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def render(dialect, calls):
    if "<|constrain|>" in dialect.head:  # Harmony's row spells one call, as a turn ends after it.
        return "<|call|><|start|>assistant".join(write_calls(dialect, [call]) for call in calls)
    return write_calls(dialect, calls)
