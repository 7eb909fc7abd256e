"""The rules that the labelled cases do not cover."""

import re

import pytest

from enginebay.common.parsing import (
    REASONING_FORMATS,
    CallArguments,
    CallEnd,
    CallFailed,
    CallStart,
    starts_in_reasoning,
)
from enginebay.common.parsing.formats.syntax import marker_of, pieces
from tests.common.parsing.support import DIALECTS, Result, make_parser, parse, render, tool

OSLO, LIMA, CLOCK = ("forecast", {"town": "Oslo"}), ("forecast", {"town": "Lima"}), ("clock", {})
HERMES = DIALECTS["hermes-0"][1]
CALL = render(HERMES, [OSLO])
each_dialect = pytest.mark.parametrize(("name", "dialect"), DIALECTS.values(), ids=list(DIALECTS))


def without_header(dialect, text):
    return text.removeprefix(dialect.address.format(name="forecast"))


@each_dialect
@pytest.mark.parametrize("position", range(3))
def test_an_unknown_tool_spares_its_neighbours(name, dialect, position):
    calls = [OSLO, LIMA]
    calls.insert(position, ("mystery", {"a": "b"}))
    result = parse(render(dialect, calls), name)
    if dialect.bare:
        assert result.calls == [OSLO, LIMA] and "mystery" in result.content
    else:
        assert result == Result(calls=calls)


@each_dialect
def test_a_cut_off_call_is_content_and_earlier_calls_survive(name, dialect):
    text = render(dialect, [LIMA]).partition("Lima")[0] + "L"
    assert parse(text, name) == Result(content=without_header(dialect, text))
    result = parse(render(dialect, [OSLO, LIMA]).partition("Lima")[0] + "L", name)
    assert result.calls == [OSLO] and result.content.endswith("L")


@each_dialect
def test_a_deleted_marker_spares_the_other_calls(name, dialect):
    text = render(dialect, [OSLO, CLOCK, LIMA])
    framing = pieces(dialect.head + dialect.tail)
    if dialect.between is None:
        framing += pieces(dialect.open + dialect.close)
    for marker in {piece for piece in framing if len(piece) > 4 and not piece.startswith("{")}:
        for found in re.finditer(re.escape(marker), text):
            calls = parse(text[: found.start()] + text[found.end() :], name).calls
            assert sum(call in calls for call in (OSLO, CLOCK, LIMA)) >= 2, (marker, found.start())


@each_dialect
def test_without_tools_markers_are_text(name, dialect):
    text = render(dialect, [OSLO])
    expected = '{"town": "Oslo"}' if name == "harmony" else without_header(dialect, text)
    assert parse(text, name, tools=[]) == Result(content=expected)


@each_dialect
def test_a_long_string_streams_before_it_closes(name, dialect):
    text = render(dialect, [("save", {"text": "word " * 50 + "END"})]).partition("END")[0]
    parser = make_parser(name)
    start, *rest = [event for char in text for event in parser.feed(char)]
    assert (start.index, start.name) == (0, "save")
    assert "".join(event.text for event in rest).count("word") == 50


@each_dialect
def test_plain_text_waits_no_longer_than_a_marker(name, dialect):
    marker = marker_of(dialect.open) or "<|x|>"
    text = f"Some {marker[:-1]} words <b> [1] {{2}} and functions " * 3
    parser, sent = make_parser(name, "think"), ""
    for end, char in enumerate(text, start=1):
        sent += "".join(event.text for event in parser.feed(char))
        assert text.startswith(sent) and end - len(sent) <= max(len(marker), len("Some "))


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("hermes", '{"town": Lima}'),
        ("hermes", '{"town": "Lima",}'),
        ("hermes", '{"town": "Lima}'),
        ("hermes", '{"town": "Lima"'),
        ("hermes", '{"days": NaN}'),
        ("hermes", '["Lima"]'),
        ("hermes", '{"a": ' + "[" * 5000 + "]" * 5000 + "}"),
        ("granite3", "{'town': 'Lima'}"),
        ("deepseek_v3", '{"town": "Lima}'),
        ("kimi_k2", '{"town": "Lima"'),
        ("harmony", '{"town": Lima}'),
        ("pythonic", '("Lima", "Peru")'),
        ("pythonic", "(days=1 2)"),
        ("pythonic", "(days=(1))"),
        ("pythonic", '(town=where, text="clock()")'),
        ("lfm2", "(town=__import__('os'))"),
        ("gemma4", "{town:Lima}"),
        ("gemma4", '{town:<|"|>Lima}'),
    ],
    ids=lambda value: value[:24],
)
def test_an_invalid_call_is_content_and_spares_its_neighbours(name, bad):
    text = render(DIALECTS[f"{name}-0"][1], [OSLO, LIMA, OSLO])
    text = re.sub(r"""[{(]"?town[^(){}]*Lima[^(){}]*[})]""", lambda _: bad, text)
    result = parse(text, name)
    assert result.calls == [OSLO, OSLO] and bad in result.content


@pytest.mark.parametrize("ending", ["", '" oops}'])
def test_a_call_quoted_in_a_bad_call_does_not_run(ending):
    text = '[TOOL_CALLS]save[ARGS]{"text": "[TOOL_CALLS]clock[ARGS]{}' + ending
    assert parse(text, "mistral") == Result(content=text)


def test_events_of_a_whole_and_a_failed_call():
    cut = '<tool_call>{"name": "save", "arguments": {"te'
    parser = make_parser("hermes")
    events = parser.feed(f"{CALL}\n{cut}") + parser.finish()
    ids = [event.id for event in events if isinstance(event, CallStart)]
    assert events == [
        CallStart(0, ids[0], "forecast"),
        CallArguments(0, '{"town": "Oslo"}'),
        CallEnd(0),
        CallStart(1, ids[1], "save"),
        CallArguments(1, '{"te'),
        CallFailed(1, cut),
    ]
    assert ids[0] != ids[1] and all(re.fullmatch("[A-Za-z0-9]{9}", id_) for id_ in ids)


def test_ids_that_a_format_supplies_come_back():
    kimi = render(DIALECTS["kimi_k2-0"][1], [("a.b:c", {})])
    result = parse(kimi, "kimi_k2")
    assert (result.calls, result.ids) == ([("a.b:c", {})], ["functions.a.b:c:0"])
    assert parse("[TOOL_CALLS]clock[CALL_ID]abcde1234[ARGS]{}", "mistral").ids == ["abcde1234"]
    assert len(parse("[TOOL_CALLS]clock[CALL_ID]7[ARGS]{}", "mistral").ids[0]) == 9


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("hermes", '<tool_call>{"parameters": {"town": "Oslo"}, "name": "forecast"}', [OSLO]),
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>', [CLOCK]),
        ("hermes", '<tool_call>{"name": "clock", "arguments": null}</tool_call>', [CLOCK]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "b\nc"}}', [("f", {"a": "b\nc"})]),
        ("llama_json", ' {"name": "clock", "parameters": {}};\n{"name": "clock"}\n', [CLOCK] * 2),
        ("mistral", '[TOOL_CALLS] [{"name": "clock", "arguments": {}}]', [CLOCK]),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|>\n<|tool_call_begin|> functions.clock:3 "
            "<|tool_call_argument_begin|> <|tool_call_end|>\n<|tool_calls_section_end|>",
            [CLOCK],
        ),
        ("qwen3_xml", "<function=clock>\n</function>\n</tool_call>", [CLOCK]),
        (
            "mimo",
            "<tool_call><function=save><parameter=text>\na\n</parameter></function></tool_call>",
            [("save", {"text": "\na\n"})],
        ),
        (
            "lfm2",
            "<|tool_call_start|>[a.b-c(from='x\ny', t=(1, -.5,), d={'k': None, 2: true},)]",
            [("a.b-c", {"from": "x\ny", "t": [1, -0.5], "d": {"k": None, "2": True}})],
        ),
        (
            "pythonic",
            r"""[save(text='\x41\101\u00e9\U0001F989\N{BULLET}\d\ud800',b='''a'b''')]""",
            [("save", {"text": "AAé🦉•\\d\ud800", "b": "a'b"})],
        ),
        (
            "gemma4",
            '<|tool_call>call:f{<|"|>a b<|"|>: None, c d: [1e3, {}]}<tool_call|>',
            [("f", {"a b": None, "c d": [1000.0, {}]})],
        ),
        ("gemma4", "<|tool_call>call:clock{}<tool_call|><|tool_response>", [CLOCK]),
        ("harmony", " to=functions.clock<|channel|>analysis<|message|>{}", [CLOCK]),
    ],
)
def test_other_spellings_of_a_call(name, text, calls):
    assert parse(text, name) == Result(calls=calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm", "Put it between <tool_call> and </tool_call>."),
        ("glm", "<tool_call>...</tool_call>"),
        ("hermes", '<tool_call>{"name": <function-name>}</tool_call>'),
        ("hermes", '<tool_call>{"answer": 1}</tool_call>'),
        ("llama_json", '{"name": "forecast", "description": "x", "parameters": {}}'),
        ("llama_json", '{"name": "Rex", "parameters": {}}'),
        ("llama_json", 'Like so: {"name": "clock", "parameters": {}}'),
        ("pythonic", "[f(x) for x in y] or [clock()]"),
        ("qwen3_xml", "<function=mystery>\n</function>"),
        ("harmony", "assistant managers go to=work"),
        ("hermes", "  leading blanks stay\n"),
        ("hermes", " \n"),
    ],
)
def test_lookalikes_are_text(name, text):
    assert parse(text, name) == Result(content=text)


def test_a_name_with_a_space_is_known_by_being_offered():
    text = "<tool_call>get time</tool_call>"
    assert parse(text, "glm", tools=[tool("get time")]).calls == [("get time", {})]


def test_blank_space_around_calls():
    assert parse(f"\n{CALL}\n\n{CALL}\n", "hermes").content == ""
    assert parse(f"{CALL}\n\nDone.", "hermes").content == "Done."
    assert parse(f"One.{CALL} {CALL} Two.", "hermes").content == "One. Two."
    assert parse("\n\nHi", None, "think", "<think></think>").content == "Hi"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Like {CALL}</think>No.", Result("No.", f"Like {CALL}")),
        (f"Like {CALL} but no", Result(reasoning=f"Like {CALL} but no")),
        (f"Like {CALL} so {CALL}\n{CALL}\n", Result("", f"Like {CALL} so ", [OSLO, OSLO])),
        (f"Go {CALL[:-20]}", Result(reasoning=f"Go {CALL[:-20]}")),
        (f"{CALL[:-17]}</think>{CALL}", Result("", CALL[:-17], [OSLO])),
        ("Never closed", Result(reasoning="Never closed")),
    ],
)
def test_calls_in_reasoning(text, expected):
    assert parse(text, "hermes", "think", "<think>\n") == expected


@pytest.mark.parametrize(
    ("name", "prompt", "text", "reasoning", "content"),
    [
        ("think", "<think>a</think>b<|user|>c", "d</think>e", "", "d</think>e"),
        ("think", "", "a<think>b</think>", "", "a<think>b</think>"),
        ("mistral", "", "<think>a[/THINK]</think>b", "a[/THINK]", "b"),
        ("granite", "", "Here's my thought process: a Here is my response: b", "a ", "b"),
        ("harmony", "", "<|channel|>analysis<|message|>a <|start|> b", "a <|start|> b", ""),
        ("harmony", "", "<|channel|>final<|message|>a <|channel|> b", "", "a <|channel|> b"),
        ("gemma4", "<|channel>thought\n", "a<channel|>b", "a", "b"),
        (
            "hunyuan_a13b",
            "</think>\n",
            "<answer>\n</answer> ends it</answer>",
            "",
            "</answer> ends it",
        ),
        (
            "harmony",
            "<|start|>assistant<|channel|>analysis<|message|>",
            "a<|end|><|start|>as",
            "a",
            "",
        ),
    ],
)
def test_reasoning(name, prompt, text, reasoning, content):
    assert parse(text, None, name, prompt) == Result(content, reasoning)


def test_starts_in_reasoning():
    assert starts_in_reasoning(REASONING_FORMATS["think"], "<think>\n")
    assert starts_in_reasoning(REASONING_FORMATS["hy_v3"], "<think:x>")
    assert not starts_in_reasoning(REASONING_FORMATS["think"], "<think>\n\n</think>\n")
    assert not starts_in_reasoning(None, "<think>")


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        (None, "7", "7"),
        ({}, "7", 7),
        ({"type": "integer"}, "007", "007"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "object"}, "{'k': [True, null]}", {"k": [True, None]}),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "null"]}, '"a"', '"a"'),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "number"]}, "2", 2),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, "auto"]}, "1", 1),
        ({"const": True}, "True", True),
        ({"oneOf": [{"type": "boolean"}, {"type": "string"}]}, "false", False),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "10115", "10115"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": 7, "anyOf": 7, "$ref": 7}, "1", 1),
    ],
)
def test_typing_of_raw_values(schema, raw, value):
    offered = tool("f") if schema is None else tool("f", x=schema)
    offered["function"]["parameters"]["$defs"] = {
        "zip": {"type": "string"},
        "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "integer"}]},
    }
    text = f"<tool_call>f<arg_key>x</arg_key><arg_value>{raw}</arg_value></tool_call>"
    [(_, arguments)] = parse(text, "glm", tools=[offered]).calls
    assert arguments == {"x": value} and type(arguments["x"]) is type(value)
