"""The `openai` client, through the real smg gateway, to two workers with a real model.

ENGINEBAY_TEST_FLEET=transformers,vllm puts the workers on those engines.
"""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.checkpoints import SMOLLM, fetch
from tests.harness import CLOCK, chat, raw, run_server, wait_until
from tests.services.router.support import run_gateway

pytestmark = pytest.mark.long

ENGINES = os.environ.get("ENGINEBAY_TEST_FLEET", "transformers,transformers").split(",")
QUESTION = "What is the capital of France?"
COUNTING = "1, 2, 3,"


@pytest.fixture(scope="module")
def workers():
    args = ("--model", fetch(SMOLLM), "--name", "smol", "--router", "-o", "dtype:float32")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = [run_server(*args, engine=e, env={"OMP_NUM_THREADS": "1"}) for e in ENGINES]
        yield list(pool.map(stack.enter_context, servers))


@pytest.fixture(scope="module")
def client(workers):
    args = ("--tokenizer-path", fetch(SMOLLM), "--tool-call-parser", "json")
    with run_gateway([worker.address for worker in workers], *args) as gateway:
        gateway.wait_for_workers(2)
        yield gateway.client


def ask(client, question=QUESTION, **fields):
    fields = {"temperature": 0, "max_tokens": 8} | fields
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model="smol", messages=messages, **fields)


def complete(client, **fields):
    fields = {"temperature": 0, "max_tokens": 6} | fields
    return client.completions.create(model="smol", prompt=COUNTING, **fields)


def num_generated(workers):
    return [worker.call("GetMetrics").tokens_generated for worker in workers]


def test_chat_equals_the_backend_service_on_both_workers(workers, client):
    expected = workers[0].predict(chat(QUESTION, Tokens=12))
    assert "Paris" in expected.message
    before = num_generated(workers)
    reply = ask(client, max_tokens=12)
    chunks = [chunk.choices[0] for chunk in ask(client, max_tokens=12, stream=True)]
    assert reply.choices[0].message.content == expected.message
    assert "".join(chunk.delta.content or "" for chunk in chunks) == expected.message
    assert chunks[-1].finish_reason == reply.choices[0].finish_reason == "stop"
    assert reply.usage.prompt_tokens == expected.prompt_tokens
    assert reply.usage.completion_tokens == expected.tokens
    assert num_generated(workers) == [count + expected.tokens for count in before]


def test_completions_equal_the_backend_service(workers, client):
    expected = workers[1].predict(raw(COUNTING, Tokens=6)).message
    choice = complete(client).choices[0]
    assert (choice.text, choice.finish_reason) == (expected, "length")
    assert "".join(chunk.choices[0].text for chunk in complete(client, stream=True)) == expected


def test_two_choices(client):
    reply = ask(client, n=2, max_tokens=3)
    assert [choice.message.content for choice in reply.choices] == ["The capital of"] * 2
    assert reply.usage.completion_tokens == 6
    texts = ["", ""]
    for chunk in ask(client, n=2, max_tokens=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == ["The capital of"] * 2


def test_logprobs(workers, client):
    expected = workers[0].predict(chat(QUESTION, Tokens=3, Logprobs=1, TopLogprobs=2)).logprobs
    fields = {"max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    chunks = [chunk.choices[0].logprobs for chunk in ask(client, stream=True, **fields)]
    streamed = [entry for logprobs in chunks if logprobs for entry in logprobs.content]
    for entries in (streamed, ask(client, **fields).choices[0].logprobs.content):
        assert [entry.token for entry in entries] == [entry["token"] for entry in expected]
        assert [entry.logprob for entry in entries] == pytest.approx(
            [entry["logprob"] for entry in expected], abs=1e-2
        )
        assert all(len(entry.top_logprobs) == 2 for entry in entries)


def test_a_stop_string_also_stops_the_engine(client):
    reply = ask(client, stop=["tal of"], max_tokens=50)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "The capi",
        "stop",
    )
    assert reply.usage.completion_tokens == 3


def test_json_schema(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = ask(client, response_format=format, max_tokens=60)
    assert json.loads(reply.choices[0].message.content) in ({"city": "Paris"}, {"city": "Rome"})


def test_a_required_tool(client):
    question = "What time is it in UTC?"
    reply = ask(client, question, tools=[CLOCK], tool_choice="required", max_tokens=100)
    call = reply.choices[0].message.tool_calls[0].function
    assert call.name == "get_time"
    assert json.loads(call.arguments)["zone"] in ("UTC", "CET")


def test_a_disconnect_frees_the_engine(workers, client):
    before = sum(num_generated(workers))
    with ask(client, stream=True, max_tokens=5000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        assert "BUSY" in [worker.state() for worker in workers]
    # Left alone, smg would cancel the stream only after 30 s.
    wait_until(lambda: all(worker.state() == "READY" for worker in workers), 20)
    assert sum(num_generated(workers)) - before < 5000


def test_mistakes_take_no_worker_out_of_service(workers, client):
    for _ in range(24):  # Ten failures in a row would open a worker's circuit breaker.
        with pytest.raises(openai.BadRequestError, match="regex"):
            ask(client, extra_body={"regex": "(unclosed"})
    before = num_generated(workers)
    for _ in workers:
        ask(client, max_tokens=1)
    assert num_generated(workers) == [count + 1 for count in before]


def test_every_request_succeeds_with_a_worker_killed(workers, client):
    """The last test, since it ends a worker."""
    os.killpg(workers[0].process.pid, signal.SIGKILL)
    workers[0].process.wait()
    for _ in range(3):
        assert ask(client, max_tokens=1).choices[0].message.content == "The"
        chunks = ask(client, max_tokens=1, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The"
