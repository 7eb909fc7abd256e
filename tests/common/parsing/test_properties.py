"""What holds for every format, on random calls and random text; and that the cost is linear."""

import sys

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from enginebay.common.parsing import REASONING_FORMATS, TOOL_FORMATS
from enginebay.common.parsing.arguments.schema import type_of
from enginebay.common.parsing.formats.syntax import Elements, GemmaLiterals, Tagged, marker_of
from enginebay.common.parsing.stream import scanner
from tests.common.parsing.fuzz import check, fragments
from tests.common.parsing.support import (
    DIALECTS,
    Result,
    collect,
    make_parser,
    random_chunks,
    render,
    tool,
)

QUICK = settings(
    max_examples=12, phases=[Phase.generate], derandomize=True, deadline=None, database=None
)

# Elements show no types and cannot quote their own prefix. test_formats.py covers them.
QUOTING = [key for key, (_, d) in DIALECTS.items() if not isinstance(d.arguments, Elements)]

keys = st.sampled_from(["a", "from", "name", "arguments", "two_words", "x-y", "città"])
strings = st.text(st.sampled_from("ab \n\t\\\"'<>/{}[](),:=é🦉\x00"), max_size=12) | st.text(
    max_size=6
)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    scalars | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)
argument_lists = st.lists(st.dictionaries(keys, values, max_size=3), min_size=1, max_size=3)


@pytest.mark.parametrize("key", QUOTING)
@QUICK
@given(argument_lists, st.integers())
def test_a_rendered_call_comes_back_equal(key, all_arguments, seed):
    name, dialect = DIALECTS[key]
    calls = [(f"tool-{index}", arguments) for index, arguments in enumerate(all_arguments)]
    tools = [tool(called, **{k: type_of(v) for k, v in args.items()}) for called, args in calls]
    chunks = random_chunks(render(dialect, calls), seed)
    assert collect(make_parser(name, tools=tools), chunks) == Result(calls=calls)


@pytest.mark.parametrize("key", QUOTING)
def test_markers_inside_a_string_are_data(key):
    name, dialect = DIALECTS[key]
    text = " and ".join([dialect.close, dialect.tail, dialect.open, dialect.head, "</think>"])
    if isinstance(dialect.arguments, Tagged):
        text = f"{marker_of(dialect.arguments.after)} then {text}"
    if not isinstance(dialect.arguments, Tagged | GemmaLiterals):
        text += render(dialect, [("clock", {})])
    calls = [("save", {"text": text})]
    assert collect(make_parser(name, "think"), render(dialect, calls)) == Result(calls=calls)


@pytest.mark.parametrize("name", TOOL_FORMATS)
@settings(QUICK, max_examples=25)
@given(st.data(), st.sampled_from([None, *REASONING_FORMATS]), st.integers())
def test_any_text_is_read_alike_at_any_chunking(name, data, reasoning, seed):
    parts = st.lists(st.sampled_from(fragments(name, reasoning)) | st.text(max_size=3), max_size=25)
    check(name, reasoning, "".join(data.draw(parts)), seed)


def work(monkeypatch, name, text):
    """Python calls made, plus characters that the scanner was left holding after each chunk."""
    count = 0
    rewind = scanner.Scanner.rewind

    def on_call(*_):
        nonlocal count
        count += 1

    def counted_rewind(self, offset):
        nonlocal count
        count += self.offset - offset
        rewind(self, offset)

    with monkeypatch.context() as patch:
        patch.setattr(scanner.Scanner, "rewind", counted_rewind)
        parser = make_parser(name, "think")
        sys.setprofile(on_call)
        try:
            for start in range(0, len(text), 4):
                parser.feed(text[start : start + 4])
                count += len(parser._machine.scanner.buffer)
            parser.finish()
        finally:
            sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "name", ["hermes", "kimi_k2", "qwen3_xml", "pythonic", "gemma4", "harmony"]
)
def test_the_work_for_an_argument_is_linear(monkeypatch, name):
    line = 'if a < b:\n    print("x", [1], {2})\n'
    small, large = (
        work(monkeypatch, name, render(DIALECTS[f"{name}-0"][1], [("save", {"text": line * n})]))
        for n in (4096 // len(line), 65536 // len(line))
    )
    assert 8 < large / small < 32


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("hermes", "", '<tool_call>{"name": "f", "arguments": {"a": "'),
        ("hermes", "", '<tool_call>{"arguments": ['),
        ("hermes", '<tool_call>{"name": "f", "arguments": {', "bad "),
        ("qwen3_xml", "<think>", "<tool_call><function=f><parameter=a>"),
        ("glm", "<tool_call>f<arg_key>a</arg_key><arg_value>", "</arg_value> "),
        ("gemma4", "", '<|tool_call>call:f{a:<|"|>'),
        ("harmony", "", "<|channel|>"),
        ("hermes", "", '` x <tool_call>{"name": "clock"}</tool_call> y '),
        ("hermes", "", '```\nx\n<tool_call>{"name": "clock"}</tool_call>y\n```\n'),
        ("hermes", "```\nx\n", '<tool_call>{"name": "f", "arguments": {"a": "'),
        ("qwen3_xml", "<tool_call><function=save><parameter=text>", "\n<parameter=a>\n</function>"),
        ("pythonic", "[save(text='", "it's "),
        ("muse", "", "<|start|>assistant to=user<|message|>a"),
    ],
)
def test_the_work_for_a_model_stuck_in_a_loop_is_linear(monkeypatch, name, start, unit):
    small, large = (work(monkeypatch, name, start + unit * n) for n in (30, 480))
    assert large / small < 32
