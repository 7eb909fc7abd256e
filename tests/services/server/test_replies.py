"""The shape of replies, on which LocalAI's routes depend."""

import pytest

from tests.harness import WEATHER, chat, raw, script, wait_until

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
THOUGHT = "<think>\nHmm.\n</think>\n\n"


@pytest.fixture(params=["predict", "stream"])
def ask(request, server):
    return getattr(server, request.param)


def test_raw_mode_leaves_markup_in_message_and_sends_no_deltas(ask):
    text = THOUGHT + CALL % "Oslo"
    answer = ask(raw(script(text), Tools='[{"function": {"name": "get_weather"}}]'))
    assert (answer.message, answer.deltas) == (text, [])


def test_reasoning_is_in_deltas_and_never_in_message(ask):
    answer = ask(chat(script(THOUGHT + "Blue, é東😀.")))
    assert (answer.reasoning.strip(), answer.content) == ("Hmm.", "Blue, é東😀.")
    assert answer.message == answer.content


def test_a_plain_unary_answer_has_no_delta(server):
    answer = server.predict(chat(script("Blue.")))
    assert (answer.message, answer.deltas) == ("Blue.", [])


def test_each_call_comes_once_and_whole_with_message_empty(ask):
    text = 'As {"name": "x"} says.' + CALL % "Oslo" + CALL % "Rome"
    answer = ask(chat(script(text, interval=0.001), tools=[WEATHER]))
    assert answer.calls == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"})]
    assert [call.index for call in answer.tool_calls] == [0, 1]
    assert len({call.id for call in answer.tool_calls} - {""}) == 2
    assert (answer.content, answer.message) == ('As {"name": "x"} says.', "")


def test_routes_that_send_a_prompt_beside_messages_get_the_template_and_a_message(ask):
    answer = ask(chat(script("Hi."), tools=[WEATHER], Prompt=script("Wrong.")))
    assert answer.message == answer.content == "Hi."


def test_a_call_that_is_cut_off_becomes_content(ask):
    answer = ask(chat(script(CALL % "Oslo"), tools=[WEATHER], Tokens=12))
    assert answer.calls == []
    assert len(answer.content) > 20
    assert (CALL % "Oslo").startswith(answer.content)


@pytest.mark.parametrize("options", [chat(script("")), chat(script("<think>Hm")), raw(script(""))])
def test_an_empty_answer_gets_one_space_so_that_it_is_not_rerun(ask, options):
    answer = ask(options)
    assert (answer.content, answer.message) == (" ", "")


def test_no_replacement_character_reaches_localai(ask):
    assert ask(raw(script("a\ufffdb"))).message == "a?b"
    assert ask(raw(script("a🦜"), Tokens=2)).message == "a?"


def test_every_reply_has_running_counts_and_the_last_has_nothing_else(server):
    *steps, last = server.stream(raw(script(" a", repeat=5, interval=0.02), Logprobs=1)).replies
    counts = [reply.tokens for reply in steps]
    assert counts == sorted(set(counts))
    assert counts[0] > 0
    assert all(reply.prompt_tokens == last.prompt_tokens > 0 for reply in steps)
    assert (last.tokens, last.message, list(last.chat_deltas)) == (6, b"", [])
    assert last.logprobs
    assert not any(reply.logprobs for reply in steps)


def test_no_limit_is_no_limit_and_steps_that_wait_are_merged(server):
    before = server.call("GetMetrics").tokens_generated
    answer = server.stream(raw(script(" a", repeat=20_000)))
    assert answer.message == " a" * 20_000
    assert len(answer.replies) < 15_000
    wait_until(lambda: server.call("GetMetrics").tokens_generated == before + 20_001)


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["o th"], "one tw"), (["<|end_of_role|>"], "one two three"), (["four!", ""], None)],
)
def test_stop_strings(ask, stops, expected):
    text = "one two three<|end_of_role|> four"
    assert ask(raw(script(text), StopPrompts=stops)).message == (expected or text)


def test_model_metadata_tells_of_thinking_and_tools(server):
    metadata = server.call("ModelMetadata")
    assert (metadata.supports_thinking, metadata.tool_format.format_type) == (True, "hermes")
    assert metadata.rendered_template == ""
