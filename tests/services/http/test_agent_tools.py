"""The tools of coding agents: hosted ones, custom ones, and those that join a conversation late."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from enginebay.common.chat.messages import PastCall
from enginebay.services.http import messages, responses
from enginebay.services.http.responses.custom import InputReader, input_of
from enginebay.services.http.responses.store import ResponseStore
from tests.common.chat.templates import template
from tests.harness import CLOCK, WEATHER, script
from tests.services.http.support import PARIS, fake_model, fetch_events, post, read_body, user

FUNCTION, OTHER = ({"type": "function"} | tool["function"] for tool in (WEATHER, CLOCK))
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(?s).*/'}
PATCH_TOOL = {"type": "custom", "name": "apply_patch", "format": LARK}
PATCH = '*** Begin\n-print("Hi")\n+print("\\n 🌍")'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def read_responses(**fields):
    body = read_body(responses.ResponsesBody, **fields)
    recalled = responses.recall(body, ResponseStore())
    return responses.read_request(body, fake_model(), recalled).request


def read_messages(**fields):
    return messages.read_request(read_body(messages.MessagesBody, **fields), fake_model())


def prompt_of(request):
    return template("keeps_one_system_message").render(request.prompt, request.tools)


def names(request):
    return [tool["function"]["name"] for tool in request.tools]


def anthropic_tool(tool, **fields):
    return {"name": tool["name"], "input_schema": tool["parameters"]} | fields


def test_a_hosted_tool_that_is_only_offered_is_left_out_with_one_line(server):
    without = post(server, "/v1/responses", input="Hi", tools=[FUNCTION])
    for _ in range(2):
        tools = [{"type": "web_search_preview"}, FUNCTION]
        assert post(server, "/v1/responses", input="Hi", tools=tools)["usage"] == without["usage"]
    assert server.log.count("leaving out the hosted tool 'web_search_preview'") == 1
    tools = [{"type": "web_search_20250305", "name": "web_search"}, anthropic_tool(FUNCTION)]
    assert names(read_messages(messages=user("Hi"), tools=tools)) == ["get_weather"]


def test_a_custom_tool_is_called_streamed_and_read_back(server):
    call = json.dumps({"name": "apply_patch", "arguments": {"input": PATCH}})
    prompt = script(f"<tool_call>\n{call}\n</tool_call>", interval=0.003)
    offer = {"type": "additional_tools", "role": "developer", "tools": [PATCH_TOOL]}
    events = fetch_events(server, "/v1/responses", input=[offer, *user(prompt)])
    for event in events:
        EVENT.validate_python(event)
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    (item,) = events[-1]["response"]["output"]
    assert (item["type"], item["name"]) == ("custom_tool_call", "apply_patch")
    assert "".join(deltas) == item["input"] == PATCH
    whole = post(server, "/v1/responses", input=prompt, tools=[PATCH_TOOL])
    assert whole["output"][0]["input"] == PATCH

    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done."}
    request = read_responses(input=[offer, *user("Hi"), item, result])
    _, called, answered = request.prompt.messages
    assert called.tool_calls == (PastCall(item["call_id"], "apply_patch", {"input": PATCH}),)
    assert (answered.role, answered.text) == ("tool", "Done.")
    assert prompt_of(request).count('start: \\"*** Begin') == 1, "the model sees the grammar once"


@pytest.mark.parametrize("text", [PATCH, "", "\\", "\\u0041", "a\tb\x01"])
def test_a_custom_input_is_the_same_however_it_is_cut(text):
    arguments = json.dumps({"input": text})
    for cut in range(len(arguments)):
        reader = InputReader()
        assert reader.feed(arguments[:cut]) + reader.feed(arguments[cut:]) == text
    assert input_of(arguments) == input_of(json.dumps({"patch": text})) == text


def test_additional_tools_join_without_changing_the_start_of_the_prompt():
    history = [*user("Hi"), {"role": "assistant", "content": "Hello."}]
    offer = {"type": "additional_tools", "role": "developer", "tools": [OTHER]}
    before = read_responses(input=history, tools=[FUNCTION])
    after = read_responses(input=[*history, offer, *user("Time?")], tools=[FUNCTION])
    head, _, tail = prompt_of(after).partition("Hello.")
    assert prompt_of(before).startswith(head)
    assert "Get the time in a time zone." in tail
    assert names(after) == ["get_weather", "get_time"]


def test_a_clients_own_tool_search_is_called_and_what_it_finds_is_callable(server):
    query = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [{"type": "tool_search", "execution": "client", "parameters": query}]
    call = json.dumps({"name": "tool_search", "arguments": {"query": "sky"}})
    prompt = script(f"<tool_call>\n{call}\n</tool_call>")
    events = fetch_events(server, "/v1/responses", input=prompt, tools=tools)
    (item,) = [EVENT.validate_python(event) for event in events][-1].response.output
    assert (item.type, item.arguments) == ("tool_search_call", {"query": "sky"})
    found = {"type": "tool_search_output", "call_id": item.call_id, "tools": [FUNCTION]}
    request = read_responses(input=[*user("Hi"), item.to_dict(), found], tools=tools)
    assert names(request) == ["tool_search", "get_weather"]
    assert prompt_of(request).startswith(prompt_of(read_responses(input="Hi", tools=tools)))


def test_a_message_between_codexs_agents_is_a_users():
    content = [
        {"type": "input_text", "text": "Payload:"},
        {"type": "encrypted_content", "encrypted_content": "Fix it."},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content}
    (message,) = read_responses(input=[item]).prompt.messages
    assert (message.role, message.text) == ("user", "Payload:\nFix it.")


def test_a_tool_reference_makes_its_tool_callable_and_keeps_the_prefix(server):
    listed, deferred = anthropic_tool(OTHER), anthropic_tool(FUNCTION, defer_loading=True)
    use = {"type": "tool_use", "id": "1", "name": "get_time", "input": {}}
    found = [{"type": "tool_reference", "tool_name": name} for name in ("get_weather", "gone")]
    history = [
        *user(script(PARIS)),
        {"role": "assistant", "content": [use]},
        *user([{"type": "tool_result", "tool_use_id": "1", "content": found}]),
    ]
    before = read_messages(messages=history[:1], tools=[listed, deferred])
    after = read_messages(messages=history, tools=[listed, deferred])
    assert (names(before), names(after)) == (["get_time"], ["get_time", "get_weather"])
    assert prompt_of(after).startswith(prompt_of(before))
    assert '"required": ["city"]' in prompt_of(after).removeprefix(prompt_of(before))
    reply = post(server, "/v1/messages", messages=history, tools=[listed, deferred])
    assert reply["content"][0]["name"] == "get_weather"

    search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert names(read_messages(messages=user("Hi"), tools=[search, deferred])) == ["get_weather"]


def test_a_system_message_adds_and_removes_tools():
    definition = {"type": "tool_definition", "definition": anthropic_tool(OTHER)}
    changes = [
        {"type": "tool_addition", "tool": definition},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_weather"}},
    ]
    history = [*user("Hi"), {"role": "system", "content": changes}]
    request = read_messages(messages=history, tools=[anthropic_tool(FUNCTION)])
    assert names(request) == ["get_time"]
    assert "get_time" not in prompt_of(request).partition("Hi")[0]


def test_a_configuration_update_holds_until_the_next():
    def update(**fields):
        return {"type": "configuration_update", **fields}

    def read(*updates):
        items = [*history, *updates, *user("Next")]
        return read_responses(input=items, tools=[FUNCTION], reasoning={"effort": "high"})

    history = [*user("Hi"), {"role": "assistant", "content": "Hello."}]
    weather = {"type": "function", "name": "get_weather"}
    schema = {"format": {"type": "json_schema", "schema": {"type": "null"}}}
    swap = update(tools={"add": [{"definition": OTHER}], "remove": [weather, {"type": "mcp"}]})
    request = read(update(reasoning={"effort": "low"}, text=schema), swap)
    assert request.prompt.variables == {"reasoning_effort": "low"}
    assert request.constraint.source == '{"type":"null"}'
    head, _, tail = prompt_of(request).partition("Hello.")
    assert prompt_of(read()).startswith(head)
    assert "get_weather is not available" in tail and "Get the time in a time zone." in tail
    assert names(request) == ["get_time"]

    assert read(update(text=schema), update(text={"format": {"type": "text"}})).constraint is None
    assert names(read(swap, update(tools={"replace": [{"reference": weather}]}))) == ["get_weather"]
    assert names(read(update(tools={"replace": []}))) == []
    sky = {"type": "namespace", "name": "sky"}
    joins = update(tools={"add": [{"definition": sky | {"tools": [OTHER]}}]})
    assert names(read(joins)) == ["get_weather", "sky__get_time"]
    assert names(read(joins, update(tools={"remove": [sky]}))) == ["get_weather"]


def test_a_search_result_is_read_as_text():
    passages = [{"type": "text", "text": text} for text in ("One.", "Two.")]
    found = {"type": "search_result", "title": "Counting", "source": "a.md", "content": passages}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [found]}
    turns = read_messages(messages=user([result, found])).prompt.messages
    assert [turn.text for turn in turns] == ["Counting\na.md\nOne.\nTwo."] * 2
