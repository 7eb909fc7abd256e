"""What each of LocalAI's routes makes of our replies. The scripted engine supplies the text."""

import re

import openai
import pytest

from tests.checkpoints import GRANITE
from tests.frontend.routes import ROUTES, TOOL_ROUTES, anthropic, openai_chat, responses
from tests.harness import CLOCK, WEATHER, script, wait_until

TOOLS = [WEATHER, CLOCK]
OSLO = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
UTC = '<tool_call>\n{"name": "get_time", "arguments": {"zone": "UTC"}}\n</tool_call>'
CALLS = [("get_weather", {"city": "Oslo"}), ("get_time", {"zone": "UTC"})]
LOOKALIKES = ['Meet {"name": "Bob"} today.', '{"name": "Bob", "arguments": {"a": 1}}']
BLANK = [{"key": "(?s).+", "value": ""}]
HAS_NO_GUARD = "this route of LocalAI takes any JSON object with a name for a call"

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])
every_route = pytest.mark.parametrize("route", ROUTES)
tool_routes = pytest.mark.parametrize("route", TOOL_ROUTES)


@pytest.fixture(scope="module")
def localai(site):
    site.register_scripted()
    site.add_model("play", "scripted", GRANITE, options=["reasoning_format:think"])
    site.add_model("raw", "scripted", GRANITE, template={})
    site.add_model("guarded", "scripted", GRANITE, function={"replace_function_results": BLANK})
    with site.run() as localai:
        yield localai


def finishes(localai):
    """How each request ended, by the backend's own log."""
    return re.findall(r" generate id=\S* finish=(\w+)", localai.log)


@both_ways
@every_route
def test_text_arrives_once_with_its_counts(localai, route, stream):
    text = "Grüße aus 東京 😀, line one.\n\nLine two."
    turn = route(localai, "play", script(text, interval=0.002), stream)
    assert turn.content == text
    tokens = localai.post("/v1/tokenize", model="play", content=text)["tokens"]
    assert turn.usage[1] == len(tokens) + 1  # And the end of the turn.


@both_ways
@every_route
def test_reasoning_stays_out_of_the_answer(localai, route, stream):
    turn = route(localai, "play", script("<think>17 is odd.</think>It is prime."), stream)
    assert turn.content == "It is prime."
    if route is openai_chat:
        assert turn.reasoning == "17 is odd."


def test_anthropic_clients_that_ask_for_thinking_get_it(localai):
    thinking = {"type": "enabled", "budget_tokens": 100}
    turn = anthropic(localai, "play", script("<think>Hm.</think>Yes."), False, thinking=thinking)
    assert (turn.reasoning, turn.content) == ("Hm.", "Yes.")


@both_ways
@tool_routes
@pytest.mark.parametrize("before", ["", "Let me look.", "<think>Two tools.</think>"])
def test_each_call_arrives_once_without_markup(localai, route, stream, before):
    turn = route(localai, "play", script(f"{before}{OSLO}\n{UTC}", interval=0.001), stream, TOOLS)
    assert turn.calls == CALLS
    assert len({call["id"] for call in turn.tool_calls}) == 2
    drops_text = route is anthropic and not stream
    assert turn.content.strip() == ("" if "<" in before or drops_text else before)
    if route is openai_chat:
        assert turn.finish_reason == "tool_calls"


@both_ways
@pytest.mark.parametrize("text", LOOKALIKES)
def test_json_in_an_answer_is_not_taken_for_a_call(localai, stream, text):
    turn = openai_chat(localai, "play", script(text, interval=0.001), stream, TOOLS)
    assert (turn.content, turn.calls, turn.finish_reason) == (text, [], "stop")


@both_ways
def test_json_before_a_call_does_not_displace_it(localai, stream):
    turn = openai_chat(localai, "play", script(LOOKALIKES[0] + OSLO), stream, TOOLS)
    assert (turn.content, turn.calls) == (LOOKALIKES[0], CALLS[:1])


@both_ways
def test_a_call_cut_by_the_token_limit_is_not_offered(localai, stream):
    turn = openai_chat(localai, "play", script(OSLO), stream, TOOLS, max_tokens=12)
    assert (turn.calls, turn.finish_reason, turn.usage[1]) == ([], "length", 12)


@both_ways
@every_route
@pytest.mark.parametrize("text", ["", "\n", "<think>Nothing to add.</think>"])
def test_an_empty_answer_is_generated_only_once(localai, route, stream, text):
    def fence():
        """The log lags, so a request that ends in its own way marks how far it has come."""
        count = finishes(localai).count("length")
        localai.chat("play", script("a b c"), max_tokens=1)
        wait_until(lambda: finishes(localai).count("length") > count)
        return finishes(localai).count("stop")

    before = fence()
    assert route(localai, "play", script(text), stream).content.strip() == ""
    assert fence() == before + 1


@both_ways
@every_route
def test_text_after_a_replacement_character_is_not_lost(localai, route, stream):
    turn = route(localai, "play", script("a\ufffdb and the rest", interval=0.002), stream)
    assert turn.content == "a?b and the rest"


@both_ways
def test_stop_strings_and_the_token_limit(localai, stream):
    turn = localai.chat("play", script("one two three"), stream=stream, stop=["o th"])
    assert (turn.content, turn.finish_reason) == ("one tw", "stop")
    turn = localai.chat("play", script("one two three"), stream=stream, max_tokens=2)
    assert (turn.content, turn.finish_reason) == ("one two", "length")


def test_several_choices(localai):
    messages = [{"role": "user", "content": script("Hello")}]
    reply = localai.openai.chat.completions.create(model="play", messages=messages, n=3)
    assert [choice.message.content for choice in reply.choices] == ["Hello"] * 3


@both_ways
def test_an_engine_error_is_an_error_and_not_text(localai, stream):
    with pytest.raises(openai.APIError, match="the script asked for an error"):
        localai.chat("play", script("So far", fault="error"), stream=stream)
    assert localai.chat("play", script("Fine")).content == "Fine"


def test_a_refusal_reaches_the_client_with_its_cause(localai):
    with pytest.raises(openai.APIError, match="no_such_tool"):
        choice = {"type": "function", "function": {"name": "no_such_tool"}}
        localai.chat("play", "Hello", tools=TOOLS, tool_choice=choice)


@both_ways
def test_a_disconnect_stops_generation(localai, stream):
    before = finishes(localai).count("cancelled")
    messages = [{"role": "user", "content": script("on and ", repeat=10_000, interval=0.05)}]
    create = localai.openai.chat.completions.create
    localai.chat("play", "Load the model.")
    if stream:
        with create(model="play", messages=messages, stream=True) as chunks:
            assert any(chunk.choices[0].delta.content for chunk in chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            create(model="play", messages=messages, timeout=2)
    wait_until(lambda: finishes(localai).count("cancelled") == before + 1)


@pytest.mark.parametrize(
    ("route", "stream"),
    [
        (anthropic, False),
        (anthropic, True),
        (responses, False),
        pytest.param(responses, True, marks=pytest.mark.xfail(strict=True, reason=HAS_NO_GUARD)),
    ],
)
@pytest.mark.parametrize("text", LOOKALIKES)
def test_the_documented_guard_keeps_json_as_text_on_the_other_routes(localai, route, stream, text):
    turn = route(localai, "guarded", script(text, interval=0.001), stream, TOOLS)
    assert (turn.content, turn.calls) == (text, [])


@both_ways
@tool_routes
def test_the_documented_guard_keeps_real_calls(localai, route, stream):
    assert route(localai, "guarded", script(OSLO + UTC), stream, TOOLS).calls == CALLS


@both_ways
def test_without_the_tokenizer_template_localai_does_the_parsing(localai, stream):
    turn = localai.chat("raw", script("<think>Hm.</think>Yes."), stream=stream)
    assert (turn.reasoning, turn.content) == ("Hm.", "Yes.")
    bare_call = '{"arguments": {"city": "Oslo"}, "name": "get_weather"}'
    assert localai.chat("raw", script(bare_call), stream=stream, tools=TOOLS).calls == CALLS[:1]
