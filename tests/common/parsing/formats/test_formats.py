"""Formats whose framing the generic tests do not reach, spelled out as their models write them."""

import pytest

from enginebay.common.parsing import choose_formats
from tests.common.parsing.support import Result, parse, tool

OSLO = ("forecast", {"town": "Oslo"})
ENVELOPE = '{"name": "forecast", "arguments": {"town": "Oslo"}}'


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        (
            "muse",
            "<|start|>assistant",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Wait.<|eom|>"
            '<|start|>assistant to=forecast<|message|><atem:function_calls>\n<atem:invoke name="'
            'forecast">\n<atem:parameter name="town">Oslo</atem:parameter>\n</atem:invoke>\n'
            "</atem:function_calls>",
        ),
        (
            "inkling",
            "",
            "<|message_model|><|content_thinking|>Hm.<|end_message|><|message_model|>"
            "<|content_text|>Wait.<|end_message|><|message_model|>forecast"
            '<|content_invoke_tool_json|>{"name":"forecast","args":{"town":"Oslo"}}<|end_message|>',
        ),
        (
            "solar",
            "<|begin|>assistant",
            "<|think|>Hm.<|end|><|begin|>assistant<|content|>Wait.<|end|><|begin|>assistant"
            "<|tool_calls|><|tool_call:begin|>x1<|tool_call:name|>forecast<|tool_call:args|>"
            '{"town": "Oslo"}<|tool_call:end|>',
        ),
        (
            "kimi_k3",
            "<|open|>think<|sep|>",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>Wait.<|close|>response<|sep|>"
            '<|open|>tools<|sep|><|open|>call tool="forecast" index="1"<|sep|><|open|>argument '
            'key="town" type="string"<|sep|>Oslo<|close|>argument<|sep|><|close|>call<|sep|>'
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        (
            "k2_horizon",
            "<ifm|think_fast>\n",
            "Hm.</ifm|think_fast>Wait.<ifm|tool_calls>\n<ifm|tool_call>forecast\n<ifm|arg_key>town"
            "</ifm|arg_key>\n<ifm|arg_type>string | null</ifm|arg_type>\n<ifm|arg_value>Oslo"
            "</ifm|arg_value>\n</ifm|tool_call>\n</ifm|tool_calls>",
        ),
        ("ergo", "", f"<ctrl1>Hm.<ctrl2>Wait.<ctrl3>{ENVELOPE}<ctrl4>"),
    ],
    ids=lambda value: value[:10],
)
def test_a_whole_turn(name, prompt, text):
    assert parse(text, name, name, prompt) == Result("Wait.", "Hm.", [OSLO])


def test_minimax_m3_types_nested_elements_by_the_schema():
    line = {"type": "object", "properties": {"sku": {"type": "string"}, "n": {"type": "integer"}}}
    offered = tool("order", lines={"type": "array", "items": line}, tags="array", extra="object")
    text = (
        '~<tool_call>\n~<invoke name="order">~<lines>~<item>~<sku>007~</sku>~<n>2~</n>~</item>'
        "~</lines>~<tags>~</tags>~<extra>~<on>true~</on>~<code>a < b~</code>~</extra>~</invoke>\n"
        "~</tool_call>"
    ).replace("~", "]<]minimax[>[")
    arguments = {
        "lines": [{"sku": "007", "n": 2}],
        "tags": [],
        "extra": {"on": True, "code": "a < b"},
    }
    result = parse(f"</mm:think>{text}", "minimax_m3", "minimax_m3", tools=[offered])
    assert result == Result(calls=[("order", arguments)])
    misnested = text.replace("</sku>", "</n>")
    assert parse(misnested, "minimax_m3", tools=[offered]) == Result(misnested)


def test_minicpm5_reads_cdata_as_it_is():
    value = "a</param></function>"
    text = f'<function name="save"><param name="text"><![CDATA[{value}]]></param></function>'
    assert parse(text, "minicpm5").calls == [("save", {"text": value})]


@pytest.mark.parametrize(
    "text", [ENVELOPE, f"[{ENVELOPE}]", f"<tool_call>[{ENVELOPE}]</tool_call>"]
)
def test_the_general_format_reads_what_an_untrained_model_writes(text):
    assert parse(text, "general") == Result(calls=[OSLO])


def test_every_parser_name_of_the_engines_is_known():
    tools = """ergo gigachat3 gigachat35 gigachat4 granite-20b-fc inkling inkling2 internlm interns1
        iquest_q1 jamba k2_horizon kimi_k3 minicpm5 minimax-m3 muse muse_glimmer musespark plamo3
        step3 xing4_0 xlam"""
    reasoning = "ergo ernie55 inkling k2_horizon kimi_k3 minicpmv minimax_m3 musespark plamo3"
    assert all(choose_formats(None, tool_parser=name).tool for name in tools.split())
    assert all(choose_formats(None, reasoning_parser=name).reasoning for name in reasoning.split())


def test_muse_quotes_a_call_in_an_answer_and_may_leave_a_message_unclosed():
    quoted = '<atem:function_calls><atem:invoke name="clock"></atem:invoke></atem:function_calls>'
    text = f" to=self<|message|>Hm. to=user<|message|>Write {quoted}"
    assert parse(text, "muse", "muse") == Result(f"Write {quoted}", "Hm. ")


def test_gemma_may_open_its_channel_without_naming_it():
    assert parse("<|channel>Hm.<channel|>Yes.", None, "gemma4") == Result("Yes.", "Hm.")
