"""GBNF, JSON Schema, regular expressions and structural tags; and where they begin."""

import json
import random
from itertools import product

import pytest

from enginebay.common.constraints import Constraint, ToolChoice
from enginebay.common.errors import InvalidRequest
from tests.common.constraints.support import vocabulary
from tests.common.parsing.support import parse, tool

# The shape of what LocalAI sends for response_format json_object.
JSON_OBJECT = r"""root ::= object
value ::= object | array | string | number | ("true" | "false" | "null") ws
object ::=
  "{" ws (
    string ":" ws value ("," ws string ":" ws value)*
  )? "}" ws
array ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" (
    [^"\\] |
    "\\" (["\\/bfnrt] | "u" [0-9a-fA-F] [0-9a-fA-F] [0-9a-fA-F] [0-9a-fA-F]) # escapes
  )* "\"" ws
number ::= ("-"? ([0-9] | [1-9] [0-9]*)) ("." [0-9]+)? ([eE] [-+]? [0-9]+)? ws
ws ::= ([ \t\n] ws)?"""
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SCHEMA = {"type": "json_schema", "json_schema": NUMBER}


def compiled(kind, source, words="granite", reasoning=None, prompt=None):
    source = source if isinstance(source, str) else json.dumps(source)
    compiler = vocabulary(words).compiler(None, reasoning)
    return compiler.compile(Constraint(kind, source), prompt=prompt)


def check(lark, good, bad, words="granite"):
    accepted = [text for text in (*good, *bad) if vocabulary(words).accepts(lark, text)]
    assert accepted == list(good)


def test_localais_json_grammar_gives_json_and_must_end():
    lark = compiled("gbnf", JSON_OBJECT)
    good = ["{}", '{\n  "a": [1.5e3, "é\\n", {"b": null}]\n}\n']
    check(lark, good, ["[]", '{"a": 01}', '{"a": "raw\nnewline"}', "{" + " " * 25 + "}"])
    for seed in range(3):
        assert isinstance(json.loads(vocabulary("granite").walk(lark, seed)), dict)


def test_a_json_string_stays_one_lexeme():
    rules = [line for line in compiled("gbnf", JSON_OBJECT).splitlines() if line.startswith("r")]
    assert rules and not any("10ffff" in rule for rule in rules)


def test_rule_order_does_not_change_the_grammar():
    rules = ['root ::= root-0 | "[" root "]"', 'root-0 ::= "a" space', 'space ::= " "?']
    assert compiled("gbnf", "\n".join(rules)) == compiled("gbnf", "\r\n".join(reversed(rules)))


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= w "a" | "(" root ")"\nw ::= [a-z]+', ["ba", "(aa)"], ["a", "(b)"]),
        ('root ::= root "+" n | n\nn ::= [0-9]{1,2}', ["1", "12+3+4"], ["123", "1+"]),
        ('root ::= "a" root | "b"', ["b", "a" * 3000 + "b"], ["a"]),
        ('root ::= a "x" | "y"\na ::= root "z"', ["y", "yzxzx"], ["yz"]),
        (r'root ::= "\x41\u00e9/\"#" [^\x00\]-] . |', ['Aé/"#🦉\n', ""], ['Aé/"#-a']),
        ('root ::= "<tool_call>\\n" [a-z]', ["<tool_call>\na"], ["a"]),
        ('root ::= start\nstart ::= "x"{2,}', ["xx"], ["x"]),
    ],
)
def test_gbnf(source, good, bad):
    check(compiled("gbnf", source), good, bad)


def random_expression(rng, depth):
    """GBNF, and a function from each rule's language to its own, up to four characters."""

    def join(left, right):
        return {a + b for a in left for b in right if len(a + b) <= 4}

    kind = rng.choice(
        ["text", "text", "rule"] + ["sequence", "sequence", "choice", "repeat"] * depth
    )
    if kind == "text":
        text = rng.choice(["a", "b", "c", "ab", "bc", "aa"])
        return f'"{text}"', lambda rules: {text}
    if kind == "rule":
        name = rng.choice(["root", "x"])
        return name, lambda rules: rules[name]
    (a, f), (b, g) = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if kind == "sequence":
        return f"({a} {b})", lambda rules: join(f(rules), g(rules))
    if kind == "choice":
        return f"({a} | {b})", lambda rules: f(rules) | g(rules)

    def star(rules):
        twice = join(once := f(rules) | {""}, once)
        return join(twice, twice)

    return (f"{a}*", star) if rng.random() < 0.6 else (f"{a}?", lambda rules: f(rules) | {""})


@pytest.mark.parametrize("seed", range(40))
def test_translation_keeps_the_language_of_random_grammars(seed):
    rng = random.Random(seed)
    bodies = {name: random_expression(rng, 3) for name in ("root", "x")}
    source = "\n".join(f'{name} ::= {body} | "c"' for name, (body, _) in bodies.items())
    language, before = {"root": set(), "x": set()}, None
    while language != before:
        before, language = language, {name: f(language) | {"c"} for name, (_, f) in bodies.items()}
    lark = compiled("gbnf", source, "plain")
    texts = ["".join(chars) for size in range(5) for chars in product("abc", repeat=size)]
    assert {text for text in texts if vocabulary("plain").accepts(lark, text)} == language["root"]


def test_json_schema_and_regex():
    schema = {**NUMBER, "x-guidance": {"whitespace_flexible": True}}
    check(compiled("json_schema", schema), ['{"n": 1}', '{"n":1}'], ["{}", '{"n":    1}'])
    check(compiled("json_schema", "true"), ["[1]"], ["x"])
    check(compiled("regex", r"^\d{2}/[a-c]+$"), ["12/ab"], ["1/a", "١٢/a"])
    grammar = compiled("regex", "a+", "plain", "think", "<think>")
    check(grammar, ["hm</think>aa"], ["aa"], "plain")


@pytest.mark.parametrize(
    ("kind", "source"), [("regex", "<tool_call>a"), ("json_schema", {"const": "<tool_call>"})]
)
def test_forced_text_may_spell_a_special_token(kind, source):
    assert "<tool_call>" in vocabulary("granite").walk(compiled(kind, source), 0)


def test_grammar_field():
    assert Constraint.from_grammar(' {"type": "object"}').kind == "json_schema"
    assert Constraint.from_grammar('root ::= "{}"').kind == "gbnf"


@pytest.mark.parametrize("words", ["plain", "tokens"])
@pytest.mark.parametrize(
    ("reasoning", "prompt", "good", "bad"),
    [
        ("think", "<think>\n", ["a <b</think>\n\n42"], ["42", "a</think>b</think>42"]),
        ("think", "", ["42", "\n<think>a</think>42"], ["<think>42", "a</think>42"]),
        ("think", "<think></think>", ["42"], ["<think>a</think>42"]),
        ("think", None, ["42"], ["<think>a</think>42"]),
        ("gemma4", "", ["<|channel>thought\na<channel|>42"], ["a"]),
        ("hunyuan_a13b", "<think>", ["a</think>\n<answer>\n42\n</answer>"], ["a</think><answer>a"]),
        ("granite", "", ["42"], ["Here is my thought process: a Here is my response:42"]),
        (
            "granite",
            "Write 'Here is my thought process:' first.",
            ["Here is my thought process: a Here is my response: 42"],
            ["a"],
        ),
        (
            "harmony",
            "<|start|>assistant",
            [
                "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>42"
            ],
            ["42"],
        ),
    ],
)
def test_constraints_begin_after_the_thinking_block(words, reasoning, prompt, good, bad):
    check(compiled("regex", "[0-9]+", words, reasoning, prompt), good, bad, words)
    assert all(parse(text, None, reasoning, prompt or "").content.strip() == "42" for text in good)


def test_a_closer_spelled_in_pieces_cannot_escape_the_constraint():
    lark = compiled("regex", "[0-9]+", "tokens", "think", "<think>")
    words = vocabulary("tokens")
    spelled = [words.backend.token_to_id(char) for char in "a</think>"]
    assert words.matcher(lark).try_consume_tokens(spelled) == len(spelled) - 1


@pytest.mark.parametrize("words", ["plain", "tokens"])
def test_required_follows_the_thinking_block(words):
    compiler = vocabulary(words).compiler("hermes", "think")
    lark = compiler.compile(prompt="<think>", tools=[tool("f")], choice=ToolChoice("required"))
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    check(lark, [f"Hm.\n</think>\n\n{call}"], [call, "Hm.</think>No."], words)


@pytest.mark.parametrize("words", ["plain", "granite"])
def test_structural_tags(words):
    begin, end, call = "<tool_call>f", "</tool_call>", '<tool_call>f{"n": 1}</tool_call>'
    tag = {"type": "tag", "begin": begin, "content": SCHEMA, "end": end}
    triggered = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": [tag]}
    legacy = {
        "structures": [{"begin": begin, "schema": NUMBER, "end": end}],
        "triggers": ["<tool_call>"],
    }
    thoughts = [{"type": "any_text"}, {"type": "const_string", "value": "END"}]
    xml = {**tag, "begin": "<f>\n", "content": {**SCHEMA, "style": "qwen_xml"}, "end": "\n</f>"}
    for node, good, bad in [
        (triggered, ["a", f"a{call}b{call}"], [f"{begin}{{}}{end}"]),
        ({**triggered, "at_least_one": True}, [f"{call}b"], ["a", f"a{call}"]),
        ({**triggered, "stop_after_first": True}, ["a", f"a{call}"], [call * 2]),
        (
            {"type": "tags_with_separator", "tags": [tag], "separator": ","},
            ["", f"{call},{call}"],
            ["a"],
        ),
        ({"type": "sequence", "elements": [*thoughts, tag]}, [f"aENEND{call}"], [call]),
        ({**tag, "content": {"type": "any_text"}}, [f"{begin}a<b{end}"], [begin]),
        ({"type": "or", "elements": [SCHEMA, {"type": "regex", "pattern": "a+"}]}, ["aa"], ["b"]),
        (
            {"type": "plus", "content": {"type": "grammar", "grammar": 'root ::= "a;"'}},
            ["a;a;"],
            [""],
        ),
        (xml, ["<f>\n<parameter=n>\n1\n</parameter>\n</f>"], ["<f>\n</f>"]),
    ]:
        source = {"type": "structural_tag", "format": node}
        check(compiled("structural_tag", source, words), good, bad, words)
    check(compiled("structural_tag", legacy, words), ["a", f"a{call}b"], [begin], words)


REFERENCES = {
    "$ref": "#/$defs/0",
    "$defs": {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(5000)} | {"5000": {}},
}


def chain(rule, length=5000):
    return "\n".join(rule.format(i, i + 1) for i in range(length))


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("gbnf", 'a ::= "x"', "'root'"),
        ("gbnf", "root ::= missing", "'missing'"),
        ("gbnf", 'root ::= "a"\nb ::= ("x"', "line 2"),
        ("gbnf", 'root ::= "a', "unclosed"),
        ("gbnf", 'root ::= "a" root', "never end"),
        ("gbnf", 'root ::= "a"{3,2}', "impossible"),
        ("gbnf", "root ::= " + "(" * 5000, "nested"),
        ("gbnf", 'root ::= "a"' + "?" * 5000, "nested"),
        ("gbnf", "root ::= r0\n" + chain('r{} ::= "a" r{}') + '\nr5000 ::= "b"', "nested"),
        ("regex", "(", "regex"),
        ("regex", "(" * 5000 + ")" * 5000, "regex"),
        ("regex", "\ud800", "malformed"),
        ("json_schema", "{oops", "not valid JSON"),
        ("json_schema", "[1]", "must be an object"),
        ("json_schema", "false", "no value"),
        ("json_schema", '{"items":' * 70 + "{}" + "}" * 70, "64 levels"),
        ("json_schema", "[" * 100_000, "nested"),
        ("json_schema", {"properties": {"a": {"$ref": "other.json"}}}, "other.json"),
        ("json_schema", REFERENCES, "400 levels"),
        ("json_schema", {"$ref": "#"}, "no text satisfies"),
        ("regex", "a?b?" * 5000, "repetitions"),
        ("structural_tag", {"triggers": []}, "structures"),
        ("structural_tag", {"format": {"type": "dispatch"}}, "dispatch"),
        ("structural_tag", {"format": 7}, "malformed"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_constraints_are_refused_by_cause(kind, source, message):
    with pytest.raises(InvalidRequest, match=message):
        compiled(kind, source, "plain")
