"""Both completion routes, through the official client, on the scripted engine."""

import base64
import json
from types import SimpleNamespace

import openai
import pytest

from enginebay.common.engine import PromptInfo, TokenLogprob
from enginebay.common.pipeline.request import Output
from enginebay.services.http.completions import TextBody, TextChoice
from tests.harness import CLOCK, WEATHER, chat, raw, script, tool
from tests.services.http.support import PARIS, fetch_text, post, rejected, user

# The official client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEXT = "Grüße from the 🌍, in several tokens."
UTC = '<tool_call>\n{"name": "get_time", "arguments": {"zone": "UTC"}}\n</tool_call>'
PACED = {"interval": 0.003}


def ask(client, prompt, **fields):
    return client.chat.completions.create(model="m", messages=user(prompt), **fields)


def deltas(chunks, field):
    return [value for c in chunks if (value := getattr(c.choices[0].delta, field, None))]


def test_chat_is_the_same_whole_streamed_and_over_grpc(server, client):
    whole = ask(client, script(TEXT))
    *chunks, last = ask(client, script(TEXT), stream=True, stream_options={"include_usage": True})
    answer = server.predict(chat(script(TEXT)))
    assert whole.choices[0].message.content == "".join(deltas(chunks, "content")) == TEXT
    assert answer.message == TEXT
    assert deltas(chunks, "role") == ["assistant"]
    assert [c.choices[0].finish_reason for c in chunks] == [None] * len(chunks[1:]) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens == answer.prompt_tokens
    assert whole.usage.completion_tokens == answer.tokens
    assert whole.usage.prompt_tokens_details.cached_tokens == 0


def test_reasoning_has_its_own_field(client):
    prompt = script("<think>Let me see.</think>Four.", **PACED)
    message = ask(client, prompt).choices[0].message
    chunks = list(ask(client, prompt, stream=True))
    assert message.reasoning_content == "".join(deltas(chunks, "reasoning_content"))
    assert (message.reasoning_content, message.content) == ("Let me see.", "Four.")


def test_arguments_stream_in_pieces_and_add_up_to_the_whole_calls(client):
    prompt, tools = script(PARIS + "\n" + UTC, interval=0.01), [WEATHER, CLOCK]
    whole = ask(client, prompt, tools=tools).choices[0]
    with client.chat.completions.stream(model="m", messages=user(prompt), tools=tools) as stream:
        pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion().choices[0]
    assert len([piece for piece in pieces if piece.index == 0 and piece.arguments_delta]) > 1
    for choice in (whole, streamed):
        calls = choice.message.tool_calls
        assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [
            ("get_weather", {"city": "Paris, France"}),
            ("get_time", {"zone": "UTC"}),
        ]
        assert len({call.id for call in calls}) == 2
        assert choice.finish_reason == "tool_calls"
        assert not choice.message.content


def test_a_reply_can_be_sent_back_as_history(client):
    first = ask(client, script(PARIS), tools=[WEATHER]).choices[0].message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": script("Sunny.")}
    messages = [*user("Weather?"), first.model_dump(), result]
    second = client.chat.completions.create(model="m", messages=messages, tools=[WEATHER])
    assert second.choices[0].message.content == "Sunny."


def test_a_broken_call_never_looks_whole(client):
    broken = PARIS[: PARIS.index("France")]
    chunks = list(ask(client, script(broken), tools=[WEATHER], stream=True))
    assert deltas(chunks, "tool_calls")
    assert chunks[-1].choices[0].finish_reason == "length"
    message = ask(client, script(broken), tools=[WEATHER]).choices[0].message
    assert (message.content, message.tool_calls) == (broken, None)


def test_choices_stops_and_limits(client):
    reply = ask(client, script("one two three"), n=3, stop=" thr")
    assert [(c.index, c.message.content) for c in reply.choices] == [
        (index, "one two") for index in range(3)
    ]
    assert reply.usage.prompt_tokens == ask(client, script("one two three")).usage.prompt_tokens
    assert reply.usage.completion_tokens == 9
    cut = ask(client, script("one two three"), max_tokens=3, max_completion_tokens=1).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("one", "length")


def test_logprobs_spell_the_text(client):
    whole = ask(client, script(TEXT), logprobs=True, top_logprobs=1).choices[0].logprobs.content
    chunks = ask(client, script(TEXT, **PACED), logprobs=True, top_logprobs=1, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == whole
    assert b"".join(bytes(entry.bytes) for entry in whole).decode() == TEXT
    assert {len(entry.top_logprobs) for entry in whole} == {1}

    old = client.completions.create(model="m", prompt=script(TEXT), logprobs=0, max_tokens=99)
    logprobs = old.choices[0].logprobs
    assert logprobs.text_offset[logprobs.tokens.index(" several")] == TEXT.index(" several")


def test_text_prompts_come_in_four_forms(server, client):
    texts = [script("first"), script("the second")]
    ids = [list(server.call("TokenizeString", raw(text)).tokens) for text in texts]
    for prompt in (texts[0], ids[0]):
        assert client.completions.create(model="m", prompt=prompt).choices[0].text == "first"
    for prompt in (texts, ids):
        reply = client.completions.create(model="m", prompt=prompt, n=2)
        assert [choice.text for choice in reply.choices] == ["first"] * 2 + ["the second"] * 2
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    streamed = ["", ""]
    for chunk in client.completions.create(model="m", prompt=texts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == ["first", "the second"]


def test_one_bad_prompt_of_several_is_refused_before_the_stream(client):
    with rejected(400, "vocabulary"):
        client.completions.create(model="m", prompt=[[1, 2]] * 5 + [[10**7]], stream=True)


@pytest.mark.parametrize(
    ("shape", "num_bytes", "dtype", "words"),
    [
        ([2, 8], 64, "float32", "[tokens, 1024]"),
        ([2, 1024], 64, "float32", "cannot hold 64 bytes"),
        ([1024], 4096, "float32", "shape"),
        ([1, 1024], 8192, "float64", "dtype"),
    ],
)
def test_wrong_embeddings_are_refused(client, shape, num_bytes, dtype, words):
    tensor = {"dtype": dtype, "shape": shape, "data": base64.b64encode(bytes(num_bytes)).decode()}
    with rejected(400, words):
        client.completions.create(model="m", prompt=None, extra_body={"prompt_embeds": tensor})


def part(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "no messages"),
        ({"messages": user("word " * 5000)}, "context"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"temperature": "hot"}, "temperature"),
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"top_p": 2}, "top_p"),
        ({"n": 0}, "$.n"),
        ({"n": 129}, "max_choices"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**400}, "the body"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {"99999999": 1}}, "vocabulary"),
        ({"logit_bias": {"hello": 1}}, "logit_bias"),
        ({"tools": [{"name": "f"}]}, "tools[0]"),
        ({"tool_choice": "required"}, "tool"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "exclude"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"maxTokens": 1}, "did you mean 'max_tokens'"),
        ({"guided_json": {"type": "object"}}, "would not enforce guided_json"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"structured_outputs": {"choice": ["a"], "regex": "b"}}, "exclude"),
        ({"continue_final_message": True, "messages": []}, "no messages"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({f"field_{index}": 1 for index in range(300)}, "over 256 fields"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        (part(type="file", file={}), "messages[0].content[0]"),
        (part(type="image_url", image_url={"url": "data:,"}), "image input"),
    ],
)
def test_mistakes_are_refused_before_any_stream(client, stream, fields, words):
    with rejected(400, words):
        ask(client, "Hi", stream=stream, extra_body=fields)


def test_fields_that_cannot_change_the_answer_pass_and_unknown_ones_warn_once(server, client):
    fields = {"store": True, "keep_alive": "5m", "cache_prompt": True, "verbosity": "low"}
    fields |= {"modalities": ["text"], "audio": None, "bad_words": [], "mirostat_tau": 5}
    for _ in range(2):
        reply = ask(client, script("ok"), max_tokens=-1, extra_body=fields)
        assert reply.choices[0].message.content == "ok"
    assert server.log.count("'mirostat_tau'") == 1
    assert "keep_alive" not in server.log


def test_an_overflow_has_the_code_that_frameworks_look_for(client):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, "word " * 5000)
    assert caught.value.code == "context_length_exceeded"


def test_a_final_message_can_be_continued(server, client):
    messages = [*user(script(" is blue.")), {"role": "assistant", "content": "The sky"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    reply = client.chat.completions.create(model="m", messages=messages, extra_body=fields)
    tokens = post(server, "/tokenize", messages=messages, **fields)["tokens"]
    assert reply.choices[0].message.content == " is blue."
    assert reply.usage.prompt_tokens == len(tokens)
    assert post(server, "/detokenize", tokens=tokens)["prompt"].endswith("The sky")


def test_a_middle_that_the_client_laid_out_ends_as_ours_does(client):
    text = script("a + b<|fim_pad|>junk")
    written = f"<|fim_prefix|>{text}<|fim_suffix|><|fim_middle|>"
    assert client.completions.create(model="m", prompt=written).choices[0].text == "a + b"
    assert client.completions.create(model="m", prompt=text).choices[0].text.endswith("junk")


@pytest.mark.parametrize("suffix", ["END", ""], ids=["text", "empty"])
def test_a_suffix_is_sent_in_the_middle_format(server, client, suffix):
    prompt = script("a + b<|fim_pad|>junk")
    reply = client.completions.create(model="m", prompt=prompt, suffix=suffix)
    written = f"<|fim_prefix|>{prompt}<|fim_suffix|>{suffix}<|fim_middle|>"
    assert reply.usage.prompt_tokens == post(server, "/tokenize", prompt=written)["count"]
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a + b", "stop")
    with rejected(400, "suffix", "text"):
        client.completions.create(model="m", prompt=[1, 2], suffix="END")


@pytest.mark.parametrize("stream", [False, True])
def test_echo_puts_the_prompt_first(client, stream):
    prompt = script("one two", **PACED)
    for max_tokens, expected in ((9, prompt + "one two"), (0, prompt)):
        reply = client.completions.create(
            model="m", prompt=prompt, echo=True, max_tokens=max_tokens, stream=stream
        )
        assert "".join(c.choices[0].text for c in (reply if stream else [reply])) == expected


@pytest.mark.parametrize("fault", ["error", "drop"])
def test_a_failure_midway_never_looks_complete(server, client, fault):
    prompt = script("so far", fault=fault)
    with rejected(500):
        ask(client, prompt)
    with pytest.raises(openai.APIError, match=r"script|dropped"):
        list(ask(client, prompt, stream=True))
    status, text = fetch_text(server, "/v1/completions", {"prompt": prompt, "stream": True})
    *chunks, last = [json.loads(line.removeprefix("data: ")) for line in text.split("\n\n")[:-1]]
    assert status == 200
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    assert last["error"]["type"] == "server_error"


def test_half_a_surrogate_pair_is_served_on_both_protocols(server):
    half = tool("f", "Cut \ud83d")
    reply = post(
        server, "/v1/chat/completions", messages=user(script("Hi") + "\ud83d"), tools=[half]
    )
    assert reply["choices"][0]["message"]["content"] == "Hi"
    schema = json.dumps({"type": "integer", "description": "Cut \ud83d"})
    assert server.predict(chat(script("7"), tools=[half], Grammar=schema)).content == "7"


def test_an_event_is_one_line_by_any_count(server):
    text = "a\u2028b\u2029c\x85d\x0ce\x1cf"
    stream = fetch_text(server, "/v1/completions", {"prompt": script(text), "stream": True})[1]
    chunks = [json.loads(line[6:]) for line in stream.splitlines()[:-2] if line]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


def test_parts_of_characters_keep_their_own_logprobs():
    spellings = [b"a", b"\xe2\x80", b"\xe2", b" \xf0", "\ufffd".encode()]
    entry = TokenLogprob(1, -1.0, tuple((id, -float(id)) for id in range(5)))
    tokenizer = SimpleNamespace(token_bytes=spellings.__getitem__, framing_ids=())
    output = Output(0, [1], "", None, [entry], PromptInfo(1), 1, "length")
    logprobs = TextChoice(0, tokenizer, TextBody(logprobs=5), "").whole([output])["logprobs"]
    keys = ["a", r"bytes:\xe2\x80", r"bytes:\xe2", r"bytes:\x20\xf0", "\ufffd"]
    assert logprobs["top_logprobs"] == [dict(zip(keys, (0, -1, -2, -3, -4), strict=True))]
    assert logprobs["tokens"] == [keys[1]]
