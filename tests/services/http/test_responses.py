"""The Responses API, through the official client and against its types, on the scripted engine."""

import asyncio
import json
import re
from types import SimpleNamespace

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

from enginebay.common.chat.messages import MediaSlot, Message, PastCall
from enginebay.common.constraints import ToolChoice
from enginebay.common.errors import PromptTooLong
from enginebay.common.limits import Limits
from enginebay.services.http.responses import ResponsesBody, read_request, recall
from enginebay.services.http.responses.store import ResponseStore, StoredResponse
from enginebay.services.http.responses.truncation import generate_truncated
from enginebay.services.http.shared.errors import NotFound
from tests.harness import CLOCK, WEATHER, script
from tests.services.http.support import (
    PARIS,
    fake_model,
    fetch_events,
    fetch_text,
    outline,
    post,
    read_body,
    rejected,
    user,
)

PATH = "/v1/responses"
TOOL, OTHER_TOOL = ({"type": "function"} | tool["function"] for tool in (WEATHER, CLOCK))
TURN = script(f"<think>I should ask.</think>One moment.{PARIS}", interval=0.003)
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def read(**fields):
    body = read_body(ResponsesBody, **fields)
    return read_request(body, fake_model(), recall(body, ResponseStore())).request


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def test_a_stream_has_every_event_and_adds_up_to_the_whole_response(server):
    whole = post(server, PATH, input=TURN, tools=[TOOL])
    events = fetch_events(server, PATH, input=TURN, tools=[TOOL])
    Response.model_validate(whole)
    for event in events:
        EVENT.validate_python(event)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(kind):
        return "content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"

    assert [kind.removeprefix("response.") for kind in outline(events)] == [
        *("created", "in_progress"),
        *item(*part("reasoning_text")),
        *item(*part("output_text")),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert final["output"] == [e["item"] for e in events if e["type"].endswith("item.done")]
    assert without_ids(final["output"]) == without_ids(whole["output"])
    assert final["usage"] == whole["usage"]
    assert whole["usage"]["output_tokens_details"] == {"reasoning_tokens": 4}
    texts = [
        "".join(e.get("delta", "") for e in events if e.get("output_index") == i) for i in range(3)
    ]
    assert texts == ["I should ask.", "One moment.", '{"city": "Paris, France"}']


def test_a_conversation_reads_the_same_however_its_history_is_sent(client):
    with client.responses.stream(model="m", input=TURN, tools=[TOOL]) as stream:
        first = stream.get_final_response()
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": script("Sunny.")}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    replies = [
        client.responses.create(model="m", tools=[TOOL], **fields)
        for fields in (
            {"input": [result], "previous_response_id": first.id},
            {"input": [*user(TURN), *first.output, result]},
            {"input": [*user(TURN), *references, result]},
        )
    ]
    past = {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
    messages = [
        *user(TURN),
        {"role": "assistant", "content": "One moment.", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": call.call_id, "content": result["output"]},
    ]
    as_chat = client.chat.completions.create(model="m", messages=messages, tools=[WEATHER])
    assert {reply.output_text for reply in replies} == {"Sunny."}
    assert len({reply.usage.input_tokens for reply in replies}) == 1
    # The tool's keys come in another order, which can cost a token.
    assert replies[0].usage.input_tokens == pytest.approx(as_chat.usage.prompt_tokens, abs=1)


def test_a_stored_response_can_be_fetched_continued_and_deleted(client):
    first = client.responses.create(model="m", input="Hi", instructions="Be brief. " * 50)
    second = client.responses.create(model="m", input="More", previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    assert second.usage.input_tokens < first.usage.input_tokens, "instructions do not carry over"
    client.responses.delete(first.id)
    fields = {"model": "m", "input": "More", "previous_response_id": second.id}
    third = client.responses.create(**fields, store=False)
    assert third.usage.input_tokens > second.usage.input_tokens
    assert client.responses.input_tokens.count(**fields).input_tokens == third.usage.input_tokens
    for gone in (first, third):
        with rejected(404, gone.id):
            client.responses.retrieve(gone.id)
        with rejected(404, gone.id):
            client.responses.create(model="m", input="Hi", previous_response_id=gone.id)
        with rejected(404, gone.output[0].id):
            client.responses.create(model="m", input=[{"id": gone.output[0].id}])


async def test_the_store_is_bounded_in_bytes_and_in_time():
    def stored(id, size):
        return StoredResponse.encode(
            {"id": id, "output": [{"id": f"{id}0"}]}, (id.encode() * size,)
        )

    store, limits = ResponseStore(), Limits(max_stored_bytes=25_000)
    assert [store.put(stored(id, 10_000), limits) for id in "abc"] == [True] * 3
    assert not store.put(stored("d", 30_000), limits)
    assert store.put(stored("e", 1), Limits(max_stored_seconds=1e-9))
    await asyncio.sleep(0.001)  # Timers fire in order, so the expiry comes before this one.
    assert [store.get(id).id for id in "bc"] == ["b", "c"]
    for id in "ade":
        with pytest.raises(NotFound):
            store.get(id)
        with pytest.raises(NotFound):
            store.get_item(f"{id}0")


@pytest.mark.parametrize("is_sent_again", [False, True])
async def test_a_long_conversation_is_counted_once_and_evicts_no_other(is_sent_again):
    store, limits = ResponseStore(), Limits(max_stored_bytes=3_000_000)
    store.put(StoredResponse.encode({"id": "other", "output": []}, (b"Hi",)), limits)
    history = ()
    for turn in range(20):
        if is_sent_again:
            history = tuple(bytes(bytearray(item)) for item in history)
        history = (*history, bytes([turn]) * 100_000)
        assert store.put(StoredResponse.encode({"id": str(turn), "output": []}, history), limits)
    assert store.get("other").history == (b"Hi",)
    assert store.get("0").history[0] is store.get("19").history[0]
    for id in ("other", *map(str, range(19))):
        store.discard(id)
    assert 2_000_000 < store.num_bytes < 2_010_000
    store.discard("19")
    assert store.num_bytes == 0


def test_the_log_does_not_lead_to_a_stored_response(server, client):
    start = len(server.log)
    response = client.responses.create(model="m", input="Hi")
    (logged,) = re.findall(r" id=(\w+)", server.log[start:])
    assert logged not in response.to_json()
    with rejected(404):
        client.responses.retrieve(f"resp_{logged}")
    with rejected(400):
        client.responses.retrieve(response.id, stream=True)
    assert response.id.removeprefix("resp_") not in server.log


def test_input_items_are_listed_a_page_at_a_time(server, client):
    first = client.responses.create(model="m", input="One", max_tool_calls=2)
    assert first.max_tool_calls == 2
    later = [{"role": "assistant", "content": "Two"}, *user("Three")]
    id = client.responses.create(model="m", input=later, previous_response_id=first.id).id
    texts = ["One", first.output_text, "Two", "Three"]
    pages = client.responses.input_items.list(id, limit=3, order="asc")
    assert (len(pages.data), pages.has_more) == (3, True)
    assert [item.content[0].text for item in pages] == texts
    whole = ResponseItemList.model_validate_json(fetch_text(server, f"{PATH}/{id}/input_items")[1])
    assert [item.content[0].text for item in whole.data] == texts[::-1]
    assert whole.data[2].id == first.output[0].id
    with rejected(400, "limit"):
        client.responses.input_items.list(id, limit=0)


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(client):
    old = [*user("word " * 1000), {"role": "assistant", "content": "Yes."}] * 6
    fields = {"model": "m", "instructions": script("Kept."), "input": [*old, *user("Well?")]}
    with rejected(400, "context"):
        client.responses.create(**fields)
    reply = client.responses.create(**fields, truncation="auto")
    assert (reply.output_text, reply.truncation) == ("Kept.", "auto")
    assert 2048 < reply.usage.input_tokens <= 3072, "a quarter is left for the answer"
    counted = client.responses.input_tokens.count(**fields, truncation="auto")
    assert counted.input_tokens == reply.usage.input_tokens
    fitting = client.responses.create(**fields | {"input": old[:7]}, truncation="auto")
    assert fitting.usage.input_tokens > 4000
    with rejected(400, "context"):
        client.responses.create(model="m", input="word " * 5000, truncation="auto")


async def test_truncation_drops_media_until_the_engine_finds_that_they_fit():
    async def generate(request):
        if len(request.media) > 1:
            raise PromptTooLong("only the engine knows")
        yield request

    async def unchanged(request):
        return request

    prompts = SimpleNamespace(encode=lambda *_: SimpleNamespace(token_ids=[]))
    model = SimpleNamespace(
        generate=generate,
        attachments=SimpleNamespace(read=unchanged),
        info=SimpleNamespace(context_length=99),
        planner=SimpleNamespace(prompts=prompts),
    )
    turns = [turn for name in "ABC" for turn in user([{"type": "input_image", "image_url": name}])]
    request = read(instructions="Be kind.", input=turns)
    (kept,) = [sent async for sent in generate_truncated(model, request)]
    assert [item.data for item in kept.media] == ["C"]
    assert [message.role for message in kept.prompt.messages] == ["system", "user"]


def test_a_cut_output_is_incomplete(server):
    whole = post(server, PATH, input=script("one two three"), max_output_tokens=2)
    assert (whole["status"], whole["output"][0]["status"]) == ("incomplete", "incomplete")
    assert whole["incomplete_details"] == {"reason": "max_output_tokens"}

    broken = PARIS[: PARIS.index("France")]
    last = fetch_events(server, PATH, input=script(broken), tools=[TOOL])[-1]
    assert last["type"] == "response.incomplete"
    assert [item["status"] for item in last["response"]["output"]] == ["incomplete"]
    (message,) = post(server, PATH, input=script(broken), tools=[TOOL])["output"]
    assert message["content"][0]["text"] == broken


def test_a_failure_midway_never_looks_complete(server, client):
    prompt = script("so far", fault="error")
    events = fetch_events(server, PATH, input=prompt)
    assert outline(events)[-3:] == ["response.output_text.delta", "error", "response.failed"]
    assert EVENT.validate_python(events[-1]).response.error.code == "server_error"
    with pytest.raises(openai.APIError, match="script"):
        list(client.responses.create(model="m", input=prompt, stream=True))


def test_typed_results_and_logprobs(server, client):
    class City(pydantic.BaseModel):
        name: str

    reply = client.responses.parse(model="m", input=script('{"name": "Oslo"}'), text_format=City)
    assert reply.output_parsed == City(name="Oslo")
    assert json.loads(read(input="Hi", text=reply.text.to_dict()).constraint.source)["required"]

    fields = {"input": script("<think>Hm.</think>Grüße 🌍", interval=0.01), "top_logprobs": 1}
    streamed = fetch_events(server, PATH, **fields)[-1]["response"]
    for response in (post(server, PATH, **fields), streamed):
        entries = Response.model_validate(response).output[1].content[0].logprobs
        assert b"".join(bytes(entry.bytes) for entry in entries).decode().endswith("Grüße 🌍")


def test_a_namespace_is_flat_for_the_model_and_restored_in_the_call(server):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]}]
    prompt = script(PARIS.replace("get_weather", "sky__get_weather"))
    (call,) = post(server, PATH, input=prompt, tools=tools)["output"]
    assert (call["namespace"], call["name"]) == ("sky", "get_weather")
    assert (
        read(input=[call], tools=tools).prompt.messages[0].tool_calls[0].name == "sky__get_weather"
    )


def test_items_become_messages():
    image = {"type": "input_image", "image_url": "I"}
    request = read(
        instructions="Be kind.",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "Look"}, image]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call", "call_id": "2", "name": "g", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "2", "output": [image]},
        ],
        tools=[TOOL, OTHER_TOOL],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": [OTHER_TOOL]},
        reasoning={"effort": "low", "summary": "auto"},
    )
    calls = PastCall("1", "f", "{}"), PastCall("2", "g", "{}")
    assert request.prompt.messages == [
        Message("system", "Be kind."),
        Message("user", ("Look", MediaSlot("image"))),
        Message("assistant", reasoning="Hm.", tool_calls=calls),
        Message("tool", (MediaSlot("image"),), tool_call_id="2"),
    ]
    assert [item.label for item in request.media] == ["input[0].content[1]", "input[4].output[0]"]
    assert (request.tools, request.tool_choice) == ([CLOCK], ToolChoice("required"))
    assert request.prompt.variables == {"reasoning_effort": "low"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "input is empty"),
        ({"input": [{"role": "wizard"}]}, "input[0]"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call'"),
        ({"input": [{"type": ["message"]}]}, "input[0]"),
        ({"input": user([{"type": "input_file", "file_id": "f"}])}, "input[0].content[0]"),
        ({"input": [{"id": "msg_1"}] * 2}, "twice"),
        ({"input": "word " * 5000}, "context"),
        ({"tools": [{"type": "local_shell"}]}, "'local_shell'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "hosted"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tools"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"tools": [TOOL, TOOL]}, "repeats"),
        ({"tools": [TOOL], "tool_choice": {"type": "file_search"}}, "file_search"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"response_format": {"type": "json_object"}}, "would not enforce"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 0}, "max_tokens"),
    ],
)
def test_mistakes_are_refused_before_any_stream(client, stream, fields, words):
    with rejected(400, words):
        client.responses.create(model="m", input="Hi", stream=stream, extra_body=fields)
