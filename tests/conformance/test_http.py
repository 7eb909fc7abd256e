"""HTTP and our completion service answer as the Backend service does, on a real engine."""

import base64
import json

import openai
import pytest

from enginebay.services.completion import completion_pb2
from enginebay.services.completion.service import SERVICE
from enginebay.services.grpc.rpc import Stub
from tests.checkpoints import SMOLLM
from tests.conformance.conftest import CONTEXT
from tests.harness import chat

# The official client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


def connect(server):
    return openai.OpenAI(base_url=f"{server.http_url}/v1", api_key=server.token, max_retries=0)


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
