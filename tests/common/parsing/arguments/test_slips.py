"""The slips that real models make: each repair, and the lookalikes that it must leave alone."""

import pytest

from tests.common.parsing.support import DIALECTS, TOOLS, Result, parse, render, tool

OSLO = ("forecast", {"town": "Oslo", "days": 2})
NOTE = tool("note", required=["title", "body"], title="string", body="string", tags="array")
CALL = render(DIALECTS["hermes-0"][1], [OSLO])
MARKED = {key: pair for key, pair in DIALECTS.items() if not pair[1].bare and key != "harmony-0"}


@pytest.mark.parametrize("key", MARKED)
@pytest.mark.parametrize("frame", ["Like so:\n````text\n%s\n````\nShall I?", "Like `%s`, say."])
def test_an_example_in_code_is_text_and_a_call_after_it_runs(key, frame):
    name, dialect = MARKED[key]
    call = render(dialect, [OSLO]).removeprefix(dialect.address.format(name="forecast"))
    example = frame % call
    assert parse(example, name) == Result(example)
    assert parse(f"{example}\n{call}", name) == Result(f"{example}\n", calls=[OSLO])


@pytest.mark.parametrize(
    "frame",
    [
        "```xml\n%s\n```",
        "~~~\n%s\n~~~\nSee?",
        "1. First:\n   ```\n   # it asks\n   %s\n   ```",
        "So: ```%s``` it is",
        "````\n```\n%s\n```\n````",
        "```\nprint('```')\n%s\n```",
        "```\n%s\nor\n%s",
        "Say ``a ` b %s`` now",
        "Cut short in `%s",
    ],
)
def test_other_kinds_of_code_hold_examples(frame):
    text = frame.replace("%s", CALL)
    assert parse(text, "hermes") == Result(text)


@pytest.mark.parametrize(
    "before",
    [
        "Run `ls` first. ",
        "The ` key is stuck.\n",
        "The ` key is stuck. ",
        "An escaped \\`",
        "```py\nx = `1\n```\n",
        "```py\nx = 1```\n",
        "```py\nnever_closed()\n",
        "About ~~~ that: ",
        "The tag is `<tool_call>`. ",
    ],
)
def test_a_call_after_code_runs(before):
    assert parse(before + CALL, "hermes") == Result(before, calls=[OSLO])


def test_code_in_one_calls_arguments_does_not_hide_the_next():
    calls = [("save", {"text": "```\n`"}), OSLO]
    assert parse(render(DIALECTS["qwen3_xml-0"][1], calls), "qwen3_xml").calls == calls


@pytest.mark.parametrize(
    "name", ["qwen3_xml", "seed_oss", "glm", "minimax_m2", "dsml", "kimi_k3", "step3", "minicpm5"]
)
@pytest.mark.parametrize("position", range(4))
def test_any_dropped_closer_is_repaired(name, position):
    dialect = DIALECTS[f"{name}-0"][1]
    closer = dialect.arguments.after.strip()
    parts = render(dialect, [OSLO, OSLO]).split(closer)
    text = closer.join(parts[: position + 1]) + closer.join(parts[position + 1 :])
    text = text.replace("Oslo\n\n", "Oslo\n")
    assert parse(text, name, finish_reason="stop") == Result(calls=[OSLO, OSLO])


def qwen(body):
    return f"<tool_call>\n<function=note>\n{body}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    "body", ["a\n<parameter=other>\nb", "use <parameter=tags> here", "a\n<parameter=title>\nb"]
)
def test_a_tag_that_cannot_be_the_next_parameter_is_data(body):
    text = qwen(f"<parameter=title>\nT\n</parameter>\n<parameter=body>\n{body}\n</parameter>")
    assert parse(text, "qwen3_xml", tools=[NOTE]).calls == [("note", {"title": "T", "body": body})]


@pytest.mark.parametrize(
    "body",
    [
        "<parameter=title>\nT <parameter=body>\nB\n</parameter>",
        "<parameter=title>\nT\n<parameter=body>\n</parameter>\n<parameter=body>\nB\n</parameter>",
    ],
)
def test_a_dropped_closer_with_two_readings_is_text(body):
    assert parse(qwen(body), "qwen3_xml", tools=[NOTE]) == Result(qwen(body))


def test_an_unclosed_value_does_not_swallow_the_next_call():
    first, second = qwen("<parameter=title>\nT"), render(DIALECTS["qwen3_xml-0"][1], [OSLO])
    result = parse(f"{first}\nAnd:\n{second}", "qwen3_xml", tools=[NOTE, *TOOLS])
    assert result.calls == [OSLO] and result.content.startswith(f"{first}\nAnd:\n")


def dsml(text):
    return f"<｜DSML｜tool_calls>{text}</｜DSML｜tool_calls>".replace("~", "｜DSML｜")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", "<|tool_call>call:forecast{\"town\": 'Oslo', days: 2}<tool_call|>"),
        ("gemma4", '<|tool_call>:forecast{town:<|"|>Oslo<|"|>,days:2}<tool_call|>'),
        ("pythonic", "[forecast('Oslo', days=2)]"),
        ("pythonic", "[forecast(2, 'Oslo'),]"),
        ("lfm2", "<|tool_call_start|>forecast(town='Oslo', days=2)<|tool_call_end|>"),
        ("mistral", '[TOOL_CALLS] {"name": "forecast", "arguments": {"town": "Oslo", "days": 2}}'),
        ("hermes", "<tool_call>" + CALL),
        ("hermes", CALL.replace('{"town', '{"input": {"town').replace("}}", "}}}")),
        ("glm", '<tool_call>forecast{"town": "Oslo", "days": 2}</tool_call>'),
        (
            "qwen3_xml",
            "<tool_call><function=forecast><parameter=arguments>{'town': 'Oslo', 'days': 2}"
            "</parameter></function></tool_call>",
        ),
        (
            "minimax_m2",
            "<minimax:tool_call><invoke name='forecast'><parameter name=town>Oslo</parameter>"
            '<parameter name = "days">2</parameter></invoke></minimax:tool_call>',
        ),
        (
            "dsml",
            dsml(
                "<~invoke name=forecast><~parameter name='town' string=false>Oslo</~parameter>"
                '<~parameter name="days" string="true">2</~parameter></~invoke>'
            ),
        ),
        (
            "kimi_k2",
            '<|tool_call_begin|>call_7<|tool_call_argument_begin|>{"town": "Oslo", "days": 2}',
        ),
    ],
)
def test_a_slip_with_one_plain_reading_is_repaired(name, text):
    assert parse(text, name) == Result(calls=[OSLO])


@pytest.mark.parametrize(
    "body", ["it's late", "the dogs' bowls", "say 'hi' twice", "say 'hi'", "rock 'n' roll"]
)
def test_an_unescaped_quote_stays_in_its_string(body):
    result = parse(f"[note(body='{body}', title='T')]", "pythonic", tools=[NOTE])
    assert result.calls == [("note", {"body": body, "title": "T"})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pythonic", "[note('T', 'B')]"),
        ("pythonic", "[note(title='T', 'B')]"),
        ("pythonic", "[note(title='T' body='B')]"),
        ("pythonic", "[note(title='T, body='B')]"),
        ("pythonic", "[note(title='T' + 'B')]"),
        ("pythonic", "[note(title='T' 'B')]"),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|><|tool_call_begin|>1<|tool_call_argument_begin|>{}",
        ),
    ],
)
def test_a_slip_with_two_readings_is_text(name, text):
    assert parse(text, name, tools=[NOTE, *TOOLS]) == Result(text)


@pytest.mark.parametrize(
    ("offered", "arguments"),
    [
        (tool("f", arguments="object", a="integer"), {"arguments": {"a": 1}}),
        (tool("f", a="integer"), {"filter": {"b": 1}}),
        (tool("f", a="integer"), {"filter": {"a": 1}, "a": 2}),
        ({"name": "f", "parameters": {"type": "object"}}, {"arguments": {}}),
    ],
)
def test_arguments_that_only_look_wrapped_are_kept(offered, arguments):
    text = render(DIALECTS["hermes-0"][1], [("f", arguments)])
    assert parse(text, "hermes", tools=[offered]).calls == [("f", arguments)]


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("tags", r"[\"a\"]", ["a"]),
        ("tags", r'"[\"a\"]"', ["a"]),
        ("tags", r'["a \"b\""]', ['a "b"']),
        ("body", r"[\"a\"]", r"[\"a\"]"),
    ],
)
def test_escaped_json_is_decoded_only_where_text_is_not_allowed(key, raw, value):
    text = qwen(f"<parameter={key}>{raw}</parameter>")
    assert parse(text, "qwen3_xml", tools=[NOTE]).calls == [("note", {key: value})]


@pytest.mark.parametrize(
    ("text", "finish_reason", "expected"),
    [
        (f"So {CALL}</think>\n", "stop", Result("", "So ", [OSLO])),
        (f"So {CALL}</think>\n", "length", Result("", f"So {CALL}")),
        (f"So {CALL}</think>{CALL}", "stop", Result("", f"So {CALL}", [OSLO])),
        ("<think> <think>So</think></think>Yes", "stop", Result("Yes", "So")),
        ("It is blue.", "stop", Result("It is blue.", "It is blue.")),
        ("It is", "length", Result("", "It is")),
        ("So</think>", "stop", Result("", "So")),
    ],
)
def test_how_reasoning_that_the_prompt_opened_ends(text, finish_reason, expected):
    assert parse(text, "hermes", "think", "<think>\n", finish_reason=finish_reason) == expected


@pytest.mark.parametrize("closer", ["</~parameter>", ""])
def test_attributes_come_in_any_order(closer):
    text = dsml(
        f'<~invoke name="forecast"><~parameter string="true" name="town">Oslo{closer}'
        "<~parameter string='false'  name='days'>3</~parameter></~invoke>"
    )
    assert parse(text, "dsml").calls == [("forecast", {"town": "Oslo", "days": 3})]


def test_a_calls_own_attributes_come_in_any_order_too():
    text = (
        '<|open|>tools<|sep|><|open|>call index="1" tool="forecast"<|sep|>'
        '<|open|>argument type="number" key="days"<|sep|>3<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>"
    )
    assert parse(text, "kimi_k3").calls == [("forecast", {"days": 3})]
