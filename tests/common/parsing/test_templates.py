"""The call that a prompt shows is detected, parses back, and fits the format's grammar."""

import pytest

from enginebay.common.chat.messages import Chat, Message, PastCall
from enginebay.common.chat.template import ChatTemplate
from enginebay.common.parsing import OutputParser
from tests.common.chat.templates import CALL_AS_JSON, SOURCES, TOKENS, template, turns
from tests.common.parsing.support import collect, tool

ARGUMENTS = {"days": 3, "exact": True, "town": "São Paulo"}
TOOL = tool("forecast", days="integer", exact="boolean", town="string")


@pytest.mark.parametrize("name", SOURCES)
def test_a_past_call_parses_back(name):
    call = Message("assistant", tool_calls=(PastCall("abcde1234", "forecast", ARGUMENTS),))
    result = Message("tool", "RESULT", tool_call_id="abcde1234")
    prompt = template(name).render(Chat([Message("user", "QUESTION"), call, result]), [TOOL])
    before, _, turn = prompt.rpartition("RESULT")[0].rpartition("QUESTION")
    row = template(name).formats.tool
    if row.dialects[0].bare:  # Such a call is one only at the start of the turn.
        lead = row.dialects[0].open or ("{" if not row.dialects[0].head else "forecast")
        turn = turn[turn.index(lead) :]
    elif row.name == "harmony":
        turn = turn[turn.index(" to=") :]
    parser = OutputParser(row, None, prompt=before + turn, tools=[TOOL])
    assert collect(parser, [turn]).calls == [("forecast", ARGUMENTS)]


def with_calls(before, after="", mention=""):
    calls = "{% for c in m.tool_calls %}" + before + CALL_AS_JSON + after + "{% endfor %}"
    return "{# " + mention + " #}" + turns("{{ m.content }}" + calls)


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (with_calls("", mention="<|header_start|>"), {}, "llama_json"),
        (with_calls("<tool_calls>[", "]</tool_calls>", "<tool_call>"), {}, "jamba"),
        (
            with_calls("<tool_calls>[", "]</tool_calls>", "<tool_call>"),
            {"tool_parser": "hunyuan_a13b"},
            "hunyuan_a13b",
        ),
        (with_calls("<tool_call>", "</tool_call>"), {"tool_parser": "qwen3_xml"}, "hermes"),
        (with_calls("<new>", mention="<arg_key>"), {"tool_parser": "lfm2"}, "lfm2"),
        (with_calls("<new>"), {}, "general"),
        (turns("<|tool_call|>"), {"tool_parser": "hermes"}, "granite3"),
        (turns("{{ m.content }}"), {"tool_parser": "none"}, None),
    ],
)
def test_a_format_is_trusted_if_it_reads_the_rendered_call(source, options, expected):
    row = ChatTemplate(source, TOKENS, **options).formats.tool
    assert (row and row.name) == expected


def test_the_dialect_that_reads_the_rendered_call_comes_first():
    source = with_calls("<|function_call|>").replace("function_call", "function_{{ 'call' }}")
    assert ChatTemplate(source, TOKENS).formats.tool.dialects[0].open == "<|function_call|>"
