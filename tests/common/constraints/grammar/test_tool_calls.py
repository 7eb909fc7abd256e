"""tool_choice and strict tools, in every format's own syntax."""

import json
from dataclasses import replace

import jsonschema
import pytest

from enginebay.common.constraints import Constraint, ToolChoice
from enginebay.common.errors import InvalidRequest
from enginebay.common.parsing import TOOL_FORMATS
from enginebay.common.parsing.formats.syntax import PythonLiterals
from tests.common.constraints.support import vocabulary
from tests.common.parsing.support import DIALECTS, Result, parse, render, tool

ORDER = tool(
    "order",
    required=["items", "size"],
    size={"enum": ["small", "small+", "large"]},
    items={"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2},
    gift="boolean",
    code={"type": "string", "pattern": "^[A-C]-\\d$"},
    day={"type": "string", "format": "date"},
    note={"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
)
ORDER["function"]["parameters"]["$defs"] = {
    "item": {
        "type": "object",
        "properties": {"qty": {"type": "integer", "minimum": 1, "maximum": 9}},
        "required": ["qty"],
        "additionalProperties": False,
    }
}
CLOCK = {"type": "function", "function": {"name": "order_time", "parameters": None}}
SAVE = tool("save", required=["text"], text="string")
TOOLS = [ORDER, CLOCK]
STRICT = [tool("save", strict=True, required=["text"], text="string"), CLOCK]
AN_ORDER = ("order", {"gift": True, "size": "small", "items": [{"qty": 2}], "code": "B-7"})
A_SAVE = ("save", {"text": 'a "b"\n<c> é'})
REQUIRED, NONE = ToolChoice("required"), ToolChoice("none")

each_vocabulary = pytest.mark.parametrize(
    "words", [pytest.param("plain", marks=pytest.mark.long), "tokens"]
)
each_format = pytest.mark.parametrize("name", TOOL_FORMATS)


def written(name, calls):
    dialect = DIALECTS[f"{name}-0"][1]
    if isinstance(dialect.arguments, PythonLiterals):  # only plain strings may take single quotes
        dialect = replace(dialect, arguments=PythonLiterals(json_spelling=True))
    return render(dialect, calls)


def answer(name, text):
    if channels := TOOL_FORMATS[name].channels:
        return channels.answer + text
    return f"<|channel|>final<|message|>{text}" if name == "harmony" else text


@each_vocabulary
@pytest.mark.parametrize("key", DIALECTS)
def test_random_walks_parse_back_to_valid_calls(words, key):
    name, dialect = DIALECTS[key]
    words = vocabulary(words)
    compiler = words.compiler(replace(TOOL_FORMATS[name], dialects=(dialect,)))
    lark = compiler.compile(prompt="", tools=TOOLS, choice=REQUIRED)
    for seed in range(2):
        # Led past the choice of a channel, as it would never find its way out of the reasoning.
        start = dialect.address.format(name="order") + dialect.open if answer(name, "") else ""
        text = words.walk(lark, f"{key}{seed}", prefer=start)
        result = parse(text, name, tools=TOOLS)
        assert result.calls and not result.content, text
        for called, arguments in result.calls:
            schema = ORDER["function"]["parameters"] if called == "order" else {"maxProperties": 0}
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


@each_vocabulary
@each_format
def test_required_and_named(words, name):
    words = vocabulary(words)
    compile_ = words.compiler(name).compile
    tools = [*TOOLS, SAVE]
    lark = compile_(prompt="", tools=tools, choice=REQUIRED)
    for call in (AN_ORDER, A_SAVE, ("order_time", {})):
        assert words.accepts(lark, written(name, [call]))
    assert not words.accepts(lark, answer(name, "Hello"))
    for bad in ({"size": "small"}, {**AN_ORDER[1], "size": "huge"}, {**AN_ORDER[1], "items": []}):
        assert not words.accepts(lark, written(name, [("order", bad)]))

    two = written(name, [A_SAVE, AN_ORDER])
    assert words.accepts(lark, two) == (name not in ("harmony", "general"))
    single = compile_(prompt="", tools=tools, choice=REQUIRED, parallel_calls=False)
    assert not words.accepts(single, two)
    named = compile_(prompt="", tools=tools, choice=ToolChoice("named", "save"))
    assert words.accepts(named, written(name, [A_SAVE]))
    assert not words.accepts(named, written(name, [AN_ORDER]))


@each_vocabulary
@each_format
def test_strict_allows_text_and_only_valid_calls(words, name):
    words = vocabulary(words)
    lark = words.compiler(name).compile(prompt="", tools=STRICT)
    assert words.accepts(lark, answer(name, "If a < b, [see] {this}."))
    assert words.accepts(lark, written(name, [A_SAVE]))
    if not TOOL_FORMATS[name].dialects[0].bare and not answer(name, ""):
        assert words.accepts(lark, f"One moment.\n{written(name, [A_SAVE])}\nDone.")
    for spelled in (False, True):
        assert not words.accepts(lark, written(name, [("save", {})]), spelled)


@each_vocabulary
@each_format
def test_none_rules_out_every_dialect(words, name):
    words = vocabulary(words)
    lark = words.compiler(name).compile(prompt="", tools=[SAVE], choice=NONE)
    assert words.accepts(lark, answer(name, '{"name": "Rex"} and a <tool> [1]'))
    for dialect in [dialect for owner, dialect in DIALECTS.values() if owner == name]:
        for spelled in (False, True):
            assert not words.accepts(lark, render(dialect, [A_SAVE]), spelled)


@each_vocabulary
@each_format
@pytest.mark.parametrize("tools", [[SAVE], STRICT], ids=["plain", "strict"])
def test_auto_with_a_constraint_allows_that_or_calls(words, name, tools):
    words = vocabulary(words)
    schema = Constraint("json_schema", '{"type": "object", "required": ["name"]}')
    lark = words.compiler(name).compile(schema, prompt="", tools=tools)
    marked = next(d for owner, d in DIALECTS.values() if owner == name and not d.bare)
    assert words.accepts(lark, answer(name, '{"name": "Rex"}'))
    assert words.accepts(lark, render(marked, [A_SAVE]))
    assert not words.accepts(lark, answer(name, "Hello"))


@pytest.mark.parametrize(
    "name", ["hermes", "qwen3_xml", "dsml", "pythonic", "gemma4", "kimi_k3", "minimax_m3"]
)
@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({"type": "object"}, {"any_key": "x", "Content-Type": "y", "größe.名": "z"}, None),
        ({"required": ["a"]}, {"a": "x"}, {}),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"n": {"type": "integer"}}}}},
            {"n": 1},
            {"n": 1.5},
        ),
        (
            {"allOf": [{"properties": {"n": {"type": "number"}}}, {"required": ["n"]}]},
            {"n": 1.5},
            {},
        ),
        (
            {"type": "object", "properties": {"next": {"$ref": "#"}, "n": {"type": "integer"}}},
            {"next": {"next": {"n": 1}}},
            {"next": {"next": {"n": []}}},
        ),
        (
            {"properties": {f"k{i}": {"type": "integer"} for i in range(70)}, "required": ["k9"]},
            {"k9": 1, "k69": 2, "k0": 3},
            {"k0": 3},
        ),
        (
            {"properties": {"t": {"const": "a/b"}, "e": {"enum": [1, 2]}}},
            {"e": 2, "t": "a/b"},
            {"e": 3},
        ),
    ],
)
def test_schema_shapes(name, parameters, good, bad):
    words = vocabulary("tokens")
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    lark = words.compiler(name).compile(tools=tools, choice=REQUIRED)
    assert words.accepts(lark, written(name, [("f", good)]))
    assert bad is None or not words.accepts(lark, written(name, [("f", bad)]))


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "pythonic", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "other.json#/a"}, "other.json"),
        ({"type": "string", "minLength": "two"}, "tool 'f'"),
    ],
)
def test_a_bad_schema_is_refused_by_name(name, schema, named):
    with pytest.raises(InvalidRequest, match=named):
        vocabulary("plain").compiler(name).compile(tools=[tool("f", x=schema)], choice=REQUIRED)


def test_gemma_takes_any_key_in_a_free_object_and_quotes_a_declared_one_that_needs_it():
    words = vocabulary("tokens")
    tools = [tool("f", headers="object", **{"dc:title": "integer"})]
    lark = words.compiler("gemma4").compile(tools=tools, choice=REQUIRED)
    text = '<|tool_call>call:f{headers:{Content-Type:1},<|"|>dc:title<|"|>:2}<tool_call|>'
    assert words.accepts(lark, text)
    arguments = {"headers": {"Content-Type": 1}, "dc:title": 2}
    assert parse(text, "gemma4", tools=tools).calls == [("f", arguments)]


@pytest.mark.parametrize("choice", [REQUIRED, ToolChoice()])
def test_kimi_k3_may_close_its_answer_before_a_call(choice):
    words = vocabulary("tokens")
    prompt = "<|open|>think<|sep|>"
    lark = words.compiler("kimi_k3", "kimi_k3").compile(prompt=prompt, tools=STRICT, choice=choice)
    text = "So.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>"
    text += written("kimi_k3", [A_SAVE]) + "<|close|>message<|sep|>"
    assert words.accepts(lark, text)
    assert parse(text, "kimi_k3", "kimi_k3", prompt, STRICT) == Result("", "So.", [A_SAVE])


def test_granite_writes_its_markers_as_tokens():
    words = vocabulary("granite")
    lark = words.compiler("hermes").compile(prompt="", tools=TOOLS, choice=REQUIRED)
    assert words.accepts(lark, written("hermes", [AN_ORDER]))
    assert not words.accepts(lark, written("hermes", [AN_ORDER]), spelled=True)
    assert parse(words.walk(lark, 0), "hermes", tools=TOOLS).calls


def test_one_call_at_most_without_parallel_calls():
    words = vocabulary("tokens")
    lark = words.compiler("hermes").compile(tools=[SAVE], parallel_calls=False)
    assert words.accepts(lark, "Sure. " + written("hermes", [A_SAVE]))
    assert not words.accepts(lark, written("hermes", [A_SAVE, A_SAVE]))


def test_a_refusal_names_the_tool_and_auto_spares_one_that_is_not_strict():
    words = vocabulary("tokens")
    tools = [*STRICT, tool("odd", tags={"$ref": "other.json"})]
    with pytest.raises(InvalidRequest, match=r"'odd'.*other.json"):
        words.compiler("hermes").compile(tools=tools, choice=REQUIRED)
    lark = words.compiler("hermes").compile(tools=tools)
    assert words.accepts(lark, written("hermes", [("odd", {"tags": [1]})]))
    assert not words.accepts(lark, written("hermes", [("save", {"text": 1})]))


def test_nothing_to_constrain():
    words = vocabulary("plain")
    assert words.compiler("hermes", "think").compile(prompt="<think>", tools=TOOLS) is None
    assert words.compiler("hermes").compile(choice=NONE) is None
    assert words.compiler().compile(tools=STRICT, choice=NONE) is None


@pytest.mark.parametrize(
    ("name", "tools", "choice", "message"),
    [
        (None, TOOLS, REQUIRED, "tool_format"),
        (None, STRICT, ToolChoice(), "tool_format"),
        ("hermes", [], REQUIRED, "no tools"),
        ("hermes", TOOLS, ToolChoice("named", "other"), "'other'"),
    ],
)
def test_impossible_choices(name, tools, choice, message):
    with pytest.raises(InvalidRequest, match=message):
        vocabulary("plain").compiler(name).compile(tools=tools, choice=choice)


NAMED = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        (ToolChoice("auto"), [None, "", "null", '""', "auto", '"auto"', '{"type":"auto"}']),
        (NONE, ["none", '"none"', {"type": "none"}]),
        (REQUIRED, ["required", '"required"', '"any"', '{"type":"any"}']),
        (
            ToolChoice("named", "f"),
            [
                NAMED,
                json.dumps(NAMED),
                json.dumps(json.dumps(NAMED)),
                '{"type":"function","name":"f"}',
                '{"type":"tool","name":"f"}',
            ],
        ),
    ],
)
def test_spellings_of_tool_choice(expected, spellings):
    assert {ToolChoice.parse(spelling) for spelling in spellings} == {expected}


@pytest.mark.parametrize("value", ["always", "7", "{}", "[", {"type": "function"}, {"type": [1]}])
def test_other_tool_choices_are_refused(value):
    with pytest.raises(InvalidRequest, match="tool_choice"):
        ToolChoice.parse(value)
