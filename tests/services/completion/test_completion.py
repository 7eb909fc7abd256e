import pytest

from enginebay.common.engine import Sampling
from enginebay.services.completion import completion_pb2 as pb
from enginebay.services.completion.service import SERVICE, read_request
from enginebay.services.grpc.rpc import Stub
from tests.checkpoints import SMOLLM, fetch
from tests.harness import Code, raw, refused, run_server, script

WIDTH = 576


@pytest.fixture(scope="module")
def server():
    with run_server("--model", fetch(SMOLLM, weights=False)) as server:
        yield server


def complete(server, **fields):
    return list(Stub(server.channel, SERVICE).Complete(pb.CompleteRequest(**fields)))


def test_unset_is_neutral_and_zero_is_zero():
    assert read_request(pb.CompleteRequest(text="Hi")).sampling == Sampling()
    values = {"temperature": 0, "seed": 0, "top_p": 0.9, "max_tokens": 3, "logit_bias": {7: 1.5}}
    assert read_request(pb.CompleteRequest(text="Hi", sampling=values)).sampling == Sampling(
        **values
    )


def test_text_and_ids_stream_the_same(server):
    text = script("one two three")
    ids = server.call("TokenizeString", raw(text)).tokens
    for prompt in ({"text": text}, {"token_ids": {"ids": ids}}):
        *chunks, last = complete(server, **prompt, sampling={"stop": [" three"]})
        assert "".join(chunk.text for chunk in (*chunks, last)) == "one two"
        assert not any(chunk.HasField("finish") for chunk in chunks)
        assert last.finish == pb.Finish(reason="STOP", prompt_tokens=len(ids), completion_tokens=3)


def test_embeddings_count_as_the_prompt(server):
    tensor = {"dtype": "bfloat16", "shape": [5, WIDTH], "data": bytes(5 * WIDTH * 2)}
    finish = complete(server, embeddings=tensor, sampling={"max_tokens": 2})[-1].finish
    assert finish == pb.Finish(reason="LENGTH", prompt_tokens=5, completion_tokens=2)


def floats(shape, data):
    return {"embeddings": {"dtype": "float32", "shape": shape, "data": data}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "no prompt"),
        ({"token_ids": {}}, "empty"),
        ({"token_ids": {"ids": [10**6]}}, "vocabulary"),
        ({"text": "Hi", "sampling": {"max_tokens": 0}}, "max_tokens"),
        ({"text": "Hi", "adapter": "pirate"}, "pirate"),
        (floats([WIDTH], bytes(4 * WIDTH)), "1 dimensions"),
        (floats([WIDTH, 1], bytes(4 * WIDTH)), f"[tokens, {WIDTH}]"),
        (floats([2, WIDTH], bytes(4 * WIDTH)), "cannot hold"),
        (floats([1, WIDTH], b"\xff" * 4 * WIDTH), "NaN"),
    ],
)
def test_mistakes_are_refused(server, fields, words):
    with refused(Code.INVALID_ARGUMENT, words):
        complete(server, **fields)
