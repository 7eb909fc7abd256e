"""Stop strings, unclosed reasoning and continued messages, through the whole pipeline."""

import pytest

from tests.harness import WEATHER, chat, raw, script

CONTINUE = {"continue_final_message": "true"}


@pytest.fixture(params=["predict", "stream"])
def ask(request, server):
    return getattr(server, request.param)


def continuing(output, last, **fields):
    return chat(script(output), {"role": "assistant", **last}, Metadata=CONTINUE, **fields)


def test_a_stop_string_applies_to_the_answer_unless_the_output_is_raw(ask):
    text = "<think>I write END last.</think>Blue. END more"
    answer = ask(chat(script(text), StopPrompts=["END"]))
    assert (answer.reasoning, answer.content) == ("I write END last.", "Blue. ")
    assert ask(raw(script(text), StopPrompts=["END"])).message == "<think>I write "


def test_reasoning_that_never_closes_is_the_answer_if_the_turn_ended(ask):
    opened = {"content": "<think>"}
    assert ask(continuing("Blue. END more", opened, StopPrompts=["END"])).content == "Blue. "
    cut_short = ask(continuing("Blue is what I would say", opened, Tokens=2))
    assert (cut_short.reasoning, cut_short.content.strip()) == ("Blue is", "")


def test_continued_reasoning_goes_on_as_reasoning(ask):
    answer = ask(continuing(" blue.</think>Blue.", {"reasoning_content": "It is"}))
    assert (answer.reasoning, answer.content) == (" blue.", "Blue.")


def test_a_call_that_the_request_began_comes_back_whole(ask):
    begun = {"content": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "'}
    answer = ask(continuing('Oslo"}}\n</tool_call>', begun, tools=[WEATHER]))
    assert (answer.calls, answer.content) == ([("get_weather", {"city": "Oslo"})], "")
