"""The Messages API, through the official client and against its types, on the scripted engine."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from enginebay.common.chat import messages as core
from enginebay.common.constraints import Constraint, ToolChoice
from enginebay.services.http.messages import MessagesBody, read_request
from tests.harness import WEATHER, script
from tests.services.http.support import (
    PARIS,
    fake_model,
    fetch_events,
    fetch_text,
    outline,
    post,
    read_body,
    user,
)

PATH = "/v1/messages"
FUNCTION = WEATHER["function"]
TOOL = {
    "name": FUNCTION["name"],
    "description": FUNCTION["description"],
    "input_schema": FUNCTION["parameters"],
    "cache_control": {"type": "ephemeral"},
}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
TURN = user(script(f"<think>I should ask.</think>One moment.{PARIS}", interval=0.003))
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def ask(server, prompt, **fields):
    fields = {"model": "m", "max_tokens": 99, "messages": user(prompt)} | fields
    return server.anthropic.messages.create(**fields)


def read(**fields):
    return read_request(read_body(MessagesBody, **fields), fake_model())


def test_a_stream_has_every_event_in_the_clients_types(server):
    events = fetch_events(server, PATH, messages=TURN, tools=[TOOL])
    for event in events:
        EVENT.validate_python(event)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert outline(events) == ["message_start", *block * 3, "message_delta", "message_stop"]
    Message.model_validate(post(server, PATH, messages=TURN, tools=[TOOL]))


def test_a_tool_round_trip_is_the_same_whole_and_streamed(server):
    fields = {"model": "m", "messages": TURN, "tools": [TOOL]}
    with server.anthropic.messages.stream(**fields, max_tokens=99) as stream:
        streamed = stream.get_final_message()
    for reply in (ask(server, "", **fields), streamed):
        thinking, text, use = reply.content
        assert (thinking.thinking, text.text) == ("I should ask.", "One moment.")
        assert (use.name, use.input) == ("get_weather", {"city": "Paris, France"})
        assert (reply.stop_reason, bool(thinking.signature)) == ("tool_use", True)
        assert reply.usage.output_tokens == streamed.usage.output_tokens > 0
        count = server.anthropic.messages.count_tokens(**fields).input_tokens
        assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (count, 0)

    result = {"type": "tool_result", "tool_use_id": use.id, "content": script("Sunny.")}
    history = [*TURN, {"role": "assistant", "content": streamed.content}, *user([result])]
    answer = ask(server, "", messages=history, tools=[TOOL])
    assert (answer.content[0].text, answer.stop_reason) == ("Sunny.", "end_turn")


def test_the_tool_runner_falls_back_from_a_thread_to_the_whole_conversation(server):
    @anthropic.beta_tool
    def get_weather(city: str):
        """Get the weather."""
        return script("Sunny.")

    runner = server.anthropic.beta.messages.tool_runner(
        model="m", max_tokens=99, messages=TURN, tools=[get_weather]
    )
    asked, answered = runner
    assert answered.content[0].text == "Sunny."
    assert answered.usage.input_tokens > asked.usage.input_tokens


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({"stop_sequences": [" thr"]}, "one two", "stop_sequence", " thr"),
        ({"max_tokens": 1}, "one", "max_tokens", None),
    ],
)
def test_stop_reasons(server, fields, text, reason, sequence):
    reply = ask(server, script("one two three"), **fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        text,
        reason,
        sequence,
    )


def test_a_full_context_and_a_broken_call_have_their_own_reasons(server):
    endless = ask(server, "word " * 4000 + script("on ", repeat=999), max_tokens=999)
    assert endless.stop_reason == "model_context_window_exceeded"
    broken = user(script(PARIS[: PARIS.index("France")]))
    events = fetch_events(server, PATH, messages=broken, tools=[TOOL])
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


def test_a_final_assistant_message_is_a_prefill(server):
    messages = [*user(script(" is blue.")), {"role": "assistant", "content": "The sky"}]
    reply = ask(server, "", messages=messages)
    continued = post(server, "/tokenize", messages=messages, continue_final_message=True)
    assert (reply.content[0].text, reply.usage.input_tokens) == (" is blue.", continued["count"])
    empty = read(messages=[*user("Hi"), {"role": "assistant", "content": ""}])
    assert (empty.continue_final_message, len(empty.prompt.messages)) == (False, 1)


def test_blocks_become_messages():
    def text(value):
        return {"type": "text", "text": value, "cache_control": {"type": "ephemeral"}}

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "I"}}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("No.")], "is_error": True}
    request = read(
        system=[text("x-anthropic-billing-header: cch=1"), text("Be kind."), text("Be brief.")],
        messages=[
            *user([image, text("Look")]),
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, use]},
            *user([result, text("Go on")]),
        ],
        tools=[TOOL],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 1024},
        output_config={"format": {"type": "json_schema", "schema": {"type": "null"}}},
    )
    assert request.prompt.messages == [
        core.Message("system", "Be kind.\nBe brief."),
        core.Message("user", (core.MediaSlot("image"), "Look")),
        core.Message("assistant", reasoning="Hm.", tool_calls=(core.PastCall("1", "f", {"a": 1}),)),
        core.Message("tool", "Error: No.", tool_call_id="1"),
        core.Message("user", "Go on"),
    ]
    assert [item.data for item in request.media] == ["I"]
    assert (request.tool_choice, request.parallel_tool_calls) == (ToolChoice("required"), False)
    assert request.prompt.variables == {"enable_thinking": True}
    assert request.thinking_token_budget == 1024
    assert request.constraint == Constraint("json_schema", '{"type":"null"}')


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": user([{"type": "tool_use"}])}, "messages[0].content[0]"),
        ({"messages": user([{"type": "tool_result"}])}, "tool_use_id"),
        ({"messages": user("word " * 5000)}, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_2025"),
        ({"tools": [SEARCH, TOOL], "tool_choice": {"type": "tool", "name": "web_search"}}, "web_"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "'g'"),
        ({"stop": ["x"]}, "stop_sequences"),
    ],
)
def test_mistakes_are_refused_before_any_stream(server, stream, fields, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(server, "Hi", stream=stream, extra_body=fields)
    assert words in ErrorResponse.model_validate(caught.value.body).error.message


def test_no_tokens_only_reads_the_prompt(server):
    whole = ask(server, "Hi", max_tokens=0)
    with server.anthropic.messages.stream(model="m", max_tokens=0, messages=user("Hi")) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert (message.content, message.stop_reason) == ([], "max_tokens")
        assert message.usage.output_tokens == 0 < message.usage.input_tokens


def test_every_error_has_anthropics_shape(server):
    body = {"messages": user("Hi")}
    answers = [
        fetch_text(server, PATH, body, {"x-api-key": "wrong"}),
        fetch_text(server, PATH, body | {"model": "other"}),
        fetch_text(server, f"{PATH}/batches", body),
        fetch_text(server, PATH, b" " * 2**21),
        fetch_text(server, PATH, {"messages": user(script(fault="error"))}),
    ]
    assert [(status, json.loads(text)["error"]["type"]) for status, text in answers] == [
        (401, "authentication_error"),
        (404, "not_found_error"),
        (404, "not_found_error"),
        (413, "request_too_large"),
        (500, "api_error"),
    ]
    with pytest.raises(anthropic.APIStatusError, match="script"):
        list(ask(server, script("so far", fault="error"), stream=True))
