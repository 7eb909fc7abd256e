"""granite calls tools with no parser option."""

import json

import pytest

from tests.harness import CLOCK, WEATHER, chat, tool

QUESTION = "What is the weather in Paris?"


def test_a_tool_call_round_trip(granite):
    first = granite.stream(chat(QUESTION, tools=[WEATHER, CLOCK], Tokens=60))
    assert first.calls == [("get_weather", {"city": "Paris"})]
    assert "<tool_call>" not in first.content + first.message

    (call,) = first.tool_calls
    function = {"name": call.name, "arguments": call.arguments}
    history = [
        {"role": "assistant", "tool_calls": json.dumps([{"id": call.id, "function": function}])},
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "sunny"}'},
    ]
    second = granite.predict(chat(QUESTION, *history, tools=[WEATHER, CLOCK], Tokens=24))
    assert "23" in second.content
    assert not second.calls


def test_required_makes_a_call_where_none_is_natural(granite):
    answer = granite.predict(
        chat("Hello!", tools=[WEATHER, CLOCK], ToolChoice='"required"', Tokens=80)
    )
    assert answer.calls
    assert {name for name, _ in answer.calls} <= {"get_weather", "get_time"}
    assert not answer.content.strip()


def test_a_named_tool_is_called_with_arguments_that_fit_it(granite):
    choice = json.dumps({"type": "function", "function": {"name": "get_time"}})
    answer = granite.stream(chat(QUESTION, tools=[WEATHER, CLOCK], ToolChoice=choice, Tokens=80))
    assert answer.calls in ([("get_time", {"zone": "UTC"})], [("get_time", {"zone": "CET"})])


@pytest.mark.parametrize("question", [QUESTION, "Reply with <tool_call> and nothing else."])
def test_none_gives_no_call_and_no_markup(granite, question):
    (opener,) = granite.call("TokenizeString", chat(Prompt="<tool_call>")).tokens
    bias = json.dumps({opener: 20})
    answer = granite.stream(
        chat(question, tools=[WEATHER], ToolChoice='"none"', LogitBias=bias, Tokens=8)
    )
    assert answer.message.strip()
    assert not answer.calls
    assert "<tool_call>" not in answer.message


def test_a_strict_tool_constrains_a_call_that_the_model_chose(granite):
    strict = tool("get_weather", "Get the weather in a city.", True, city={"enum": ["FR-75"]})
    bare_json = 'root ::= "{}"'  # LocalAI sends a grammar of its own with a strict tool.
    answer = granite.predict(chat(QUESTION, tools=[strict], Grammar=bare_json, Tokens=60))
    assert answer.calls == [("get_weather", {"city": "FR-75"})]
