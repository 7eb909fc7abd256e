"""CPU time of the output parser. A linear parser costs the same for each chunk at any size.

Each figure is the best of several runs, and includes building the parser and checking the call.
"""

import json
import time

from rich.table import Table

from enginebay.common.parsing import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    CallEnd,
    Content,
    OutputParser,
    Reasoning,
)

from .compare import Bench, console

CHUNK = 4
SIZES = {"4 KB": 4 << 10, "1 MB": 1 << 20}
CODE = 'def area(r):\n    if r < 0:\n        raise ValueError("bad", [r])\n    return {"a": r}\n'
PROSE = "The quick answer is that it depends, since x < y holds only for some of the inputs.\n"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]

# A label, the tool format, the text that is repeated, how it is spelled, and the output around it.
WORKLOADS = (
    ("content", "hermes", PROSE, str, "%s"),
    ("reasoning", "hermes", PROSE, str, "<think>%s"),
    (
        "A: JSON object (hermes)",
        "hermes",
        CODE,
        json.dumps,
        '<tool_call>{"name": "save", "arguments": {"text": %s}}</tool_call>',
    ),
    ("B: header (mistral)", "mistral", CODE, json.dumps, '[TOOL_CALLS]save[ARGS]{"text": %s}'),
    (
        "C: tagged (qwen3_xml)",
        "qwen3_xml",
        CODE,
        str,
        "<tool_call><function=save><parameter=text>%s</parameter></function></tool_call>",
    ),
    ("D: Python (pythonic)", "pythonic", CODE, repr, "[save(text=%s)]"),
    (
        "E: Gemma (gemma4)",
        "gemma4",
        CODE,
        str,
        '<|tool_call>call:save{text:<|"|>%s<|"|>}<tool_call|>',
    ),
    (
        "F: channels (harmony)",
        "harmony",
        CODE,
        json.dumps,
        '<|channel|>commentary to=functions.save<|message|>{"text": %s}',
    ),
)


def microseconds_per_chunk(tool_format: str, output: str, is_call: bool, runs: int) -> float:
    chunks = [output[start : start + CHUNK] for start in range(0, len(output), CHUNK)]
    formats = TOOL_FORMATS[tool_format], REASONING_FORMATS["think"]
    best = float("inf")
    for _ in range(runs):
        started = time.process_time()
        reader = OutputParser(*formats, prompt="", tools=TOOLS)
        last = []
        for chunk in chunks:
            last = reader.feed(chunk) or last
        last = reader.finish() or last
        best = min(best, time.process_time() - started)
        if not isinstance(last[-1], CallEnd if is_call else Content | Reasoning):
            raise SystemExit(f"{tool_format} misread its workload: {last[-1]}")
    return best / len(chunks) * 1e6


def parser(bench: Bench) -> None:
    """CPU for each 4-character chunk, at 4 KB and at 1 MB, in each family of formats."""
    table = Table("Output", *SIZES, title=f"CPU µs per {CHUNK}-character chunk")
    for label, tool_format, text, spell, frame in WORKLOADS:
        row = []
        for size in SIZES.values():
            output = frame % spell((text * (size // len(text) + 1))[:size])
            num_runs = bench.rounds * (1 if size == max(SIZES.values()) else 20)
            row.append(microseconds_per_chunk(tool_format, output, text is CODE, num_runs))
        table.add_row(label, *(f"{cost:.1f}" for cost in row))
    console.print(table)
