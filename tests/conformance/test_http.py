"""HTTP and our completion service answer as the Backend service does, on a real engine."""

import base64
import json

import anthropic
import numpy as np
import openai
import pytest

from enginebay.services.completion import completion_pb2
from enginebay.services.completion.service import SERVICE
from enginebay.services.grpc.rpc import Stub
from tests.checkpoints import SMOLLM
from tests.conformance.conftest import CONTEXT
from tests.conformance.test_media import picture
from tests.harness import chat

# The official client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


def connect(server):
    return openai.OpenAI(base_url=f"{server.http_url}/v1", api_key=server.token, max_retries=0)


def connect_anthropic(server):
    return anthropic.Anthropic(base_url=server.http_url, api_key=server.token, max_retries=0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_http_and_grpc_give_the_same_text(smollm, temperature):
    expected = smollm.predict(chat(QUESTION, Tokens=6, Temperature=temperature, Seed=7))
    fields = {"model": SMOLLM, "messages": MESSAGES, "max_tokens": 6, "seed": 7}
    with connect(smollm) as client:
        whole = client.chat.completions.create(**fields, temperature=temperature)
        chunks = client.chat.completions.create(**fields, temperature=temperature, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert whole.choices[0].message.content == streamed == expected.message != ""
    assert whole.usage.prompt_tokens == expected.prompt_tokens


def test_responses_and_messages_give_the_same_text_and_report_the_cache(smollm):
    question = "Think of the great cities of Europe. " * 20 + QUESTION
    expected = smollm.predict(chat(question, Tokens=4))
    with connect(smollm) as client, connect_anthropic(smollm) as claude:
        response = client.responses.create(
            model=SMOLLM, input=question, max_output_tokens=4, temperature=0
        )
        message = claude.messages.create(
            model=SMOLLM,
            messages=[{"role": "user", "content": question}],
            max_tokens=4,
            extra_body={"temperature": 0},
        )
    assert response.output_text == message.content[0].text == expected.message
    cached = message.usage.cache_read_input_tokens
    assert cached == response.usage.input_tokens_details.cached_tokens > 0
    assert message.usage.input_tokens + cached == expected.prompt_tokens


def test_an_echo_scores_the_prompt_as_the_reference_does(smollm, reference):
    ids = reference.encode(QUESTION)
    rows = reference.logits(ids[:1], ids[1:]).log_softmax(-1)
    expected = rows[range(len(rows)), ids[1:]].tolist()
    fields = {"model": SMOLLM, "echo": True, "logprobs": 1, "extra_body": {"prompt_logprobs": 1}}
    with connect(smollm) as client:
        (alone,) = client.completions.create(**fields, prompt=QUESTION, max_tokens=0).choices
        (longer,) = client.completions.create(**fields, prompt=ids, max_tokens=1).choices
    assert alone.text == "".join(alone.logprobs.tokens) == QUESTION
    assert alone.logprobs.text_offset[-1] == len(QUESTION) - 1
    assert len(longer.logprobs.tokens) == len(ids) + 1
    for choice in (alone, longer):
        first, *others = choice.logprobs.token_logprobs[: len(ids)]
        assert first is choice.logprobs.top_logprobs[0] is choice.prompt_logprobs[0] is None
        np.testing.assert_allclose(others, expected, atol=2e-3)
        for candidates, id, row in zip(choice.prompt_logprobs[1:], ids[1:], rows, strict=True):
            assert candidates[str(id)]["logprob"] == pytest.approx(row[id].item(), abs=2e-3)
            assert candidates[str(row.argmax().item())]["rank"] == 1


def test_a_suffix_steers_the_middle(granite):
    with connect(granite) as client:
        reply = client.completions.create(
            model="", prompt="def ", suffix="(a, b):\n    return a * b\n", temperature=0
        )
    assert reply.choices[0].finish_reason == "stop"
    assert reply.choices[0].text.startswith(("mul", "prod"))


def test_an_image_is_seen_and_counted_on_responses_and_messages(smolvlm):
    source = {"type": "base64", "media_type": "image/png", "data": picture("red")}
    question = "What color is this? Answer in one word."
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    parts = [
        {"type": "input_image", "image_url": f"data:image/png;base64,{source['data']}"},
        {"type": "input_text", "text": question},
    ]
    with connect(smolvlm) as client, connect_anthropic(smolvlm) as claude:
        response = client.responses.create(
            model="", input=[{"role": "user", "content": parts}], max_output_tokens=4, temperature=0
        )
        counted = claude.messages.count_tokens(
            model="", messages=[{"role": "user", "content": blocks}]
        )
    assert "red" in response.output_text.lower()
    assert counted.input_tokens == response.usage.input_tokens


@pytest.mark.slow
def test_a_thinking_budget_closes_the_thought_and_the_answer_keeps_its_grammar(load, reference):
    server = load(SMOLLM, MaxModelLen=CONTEXT, Options=["reasoning_format:think"])
    prompt = f"{QUESTION}\n<think>"
    ids = reference.encode(prompt)
    thought = reference.generate(ids, 5, min_new_tokens=5)
    closed = [*thought, *reference.encode("</think>")]
    answer = reference.generate(ids + closed, 4, min_new_tokens=4)
    fields = {"model": SMOLLM, "prompt": prompt, "temperature": 0, "max_tokens": len(closed) + 4}
    budget = {"thinking_token_budget": 5, "min_tokens": fields["max_tokens"]}
    choices = {"structured_outputs": {"choice": ["C++", "St. Ives"]}, "min_tokens": 6}
    with connect(server) as client:
        free = client.completions.create(**fields, extra_body=budget)
        bound = client.completions.create(
            **fields | {"max_tokens": 30}, extra_body=budget | choices
        )
    assert free.choices[0].text == reference.decode(closed + answer)
    assert free.usage.prompt_tokens == len(ids)
    assert bound.choices[0].text.removeprefix(reference.decode(closed)) in ("C++", "St. Ives")


def test_response_format_is_enforced(smollm):
    schema = {"enum": ["Lyon", "Nice"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    with connect(smollm) as client:
        reply = client.chat.completions.create(
            model=SMOLLM, messages=MESSAGES, response_format=response_format, temperature=0
        )
    assert json.loads(reply.choices[0].message.content) in schema["enum"]


@pytest.mark.slow
def test_input_embeddings_equal_ids_on_both_protocols(load, reference):
    server = load(SMOLLM, {"enable_prompt_embeds": True}, MaxModelLen=CONTEXT)
    ids = reference.encode_chat(QUESTION)
    rows = reference.model.get_input_embeddings().weight[ids].numpy()
    tensor = {"dtype": "float32", "shape": rows.shape, "data": rows.tobytes()}
    sampling = {"max_tokens": 6, "temperature": 0}
    expected = reference.decode(reference.generate(ids, 6))

    for prompt in ({"token_ids": {"ids": ids}}, {"embeddings": tensor}):
        request = completion_pb2.CompleteRequest(**prompt, sampling=sampling)
        chunks = Stub(server.channel, SERVICE).Complete(request, metadata=server.metadata)
        assert "".join(chunk.text for chunk in chunks) == expected

    as_json = {"prompt_embeds": tensor | {"data": base64.b64encode(tensor["data"]).decode()}}
    with connect(server) as client:
        for prompt in ({"prompt": ids}, {"prompt": None, "extra_body": as_json}):
            reply = client.completions.create(model=SMOLLM, **prompt, **sampling)
            assert (reply.choices[0].text, reply.usage.prompt_tokens) == (expected, len(ids))
