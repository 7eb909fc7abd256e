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
from enginebay.common.parsing.syntax import Envelope, Gemma, Json, Python, Tagged, for_prompt

# Model-labelled: the expected answers were written from the formats' rules, not by running models.
CASES = [
    json.loads(line)
    for line in Path(__file__).with_name("cases.jsonl").read_text("utf-8").split("\n")
    if line
]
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


def collect(parser, chunks):
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()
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


def parse(text, *args, **kwargs):
    """Parses `text` whole, and checks that one character at a time gives the same."""
    result = collect(make_parser(*args, **kwargs), [text])
    assert collect(make_parser(*args, **kwargs), text) == result
    return result


def run_case(case, chunks):
    formats = choose_formats(
        None, tool_parser=case["tool_parser"], reasoning_parser=case["reasoning_parser"]
    )
    assert not formats.warnings
    prompt, tools = case["prompt_tail"], case["tools"]
    return collect(
        OutputParser(formats.tool, formats.reasoning, prompt=prompt, tools=tools), chunks
    )


def random_chunks(text, seed):
    rng = random.Random(seed)
    cuts = sorted(rng.randint(0, len(text)) for _ in range(len(text) // rng.randint(2, 9)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def render(dialect, calls):
    bodies = [render_call(dialect, *call, index) for index, call in enumerate(calls)]
    if dialect.between is not None:
        return dialect.open + dialect.between.join(bodies) + dialect.close
    joiner = "<|call|><|start|>assistant" if "<|message|>" in dialect.head else dialect.joiner
    return joiner.join(dialect.open + body + dialect.close for body in bodies)


def render_call(dialect, name, arguments, index=0):
    head = dialect.head.format(name=name, id=f"call{index:05}", header=f"functions.{name}:{index}")
    match dialect.arguments:
        case Envelope(name_key=None):
            body = _json({name: arguments})
        case Envelope(name_key, arguments_key, counter_key):
            counter = {counter_key: str(index)} if counter_key else {}
            body = _json({**counter, name_key: name, arguments_key: arguments})
        case Json():
            body = _json(arguments)
        case Python(json_spelling):
            spell = _json if json_spelling else repr
            body = "(" + ", ".join(f"{k}={spell(v)}" for k, v in arguments.items()) + ")"
        case Gemma(quote):
            body = _gemma(arguments, quote)
        case Tagged() as tags:
            body = "".join(_tagged(tags, key, value) for key, value in arguments.items())
    return head + body + dialect.tail


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _tagged(tags, key, value):
    is_text = isinstance(value, str)
    text = value if is_text else json.dumps(value)
    if tags.trims_newline and not tags.before.endswith("\n") and text != text.strip("\n"):
        text = f"\n{text}\n"
    return tags.before.format(key=key, string=json.dumps(is_text)) + text + tags.after


def _gemma(value, quote):
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return "[" + ",".join(_gemma(item, quote) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_gemma(v, quote)}" for k, v in value.items()) + "}"
    return json.dumps(value)
