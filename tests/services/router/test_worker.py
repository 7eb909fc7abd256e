"""The worker's protocol and life, on the scripted engine."""

import hashlib
import io
import zipfile
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from tokenizers import Tokenizer

from enginebay.services.grpc.rpc import Stub
from enginebay.services.localai.client import free_address, spawned
from enginebay.services.router.request import SAMPLING_FIELDS, UNSUPPORTED
from enginebay.services.router.service import SERVICE
from tests.checkpoints import SMOLLM, fetch
from tests.harness import RUN_SH, Code, refused, run_server, script, wait_until
from tests.services.router.support import generate_request, run_gateway

EOS = 2
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
ENDLESS = {"text": "on and ", "repeat": 4000, "interval": 0.01}


@pytest.fixture(scope="module")
def folder():
    return fetch(SMOLLM, weights=False)


@pytest.fixture(scope="module")
def server(folder):
    options = ("-o", "max_requests:4", "-o", f"chat_template:{TEMPLATE}")
    with run_server("--model", folder, "--name", "smol", "--router", *options) as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    return Stub(server.channel, SERVICE)


@pytest.fixture(scope="module")
def encode(folder):
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture
def play(stub, encode):
    def play(played, **fields):
        played = {"text": played} if isinstance(played, str) else played
        return stub.Generate(generate_request(encode(script(**played)), **fields), timeout=60)

    return play


def test_chunks_are_deltas_and_each_sequence_completes_once(play, encode):
    fields = {"sampling": {"num_return_sequences": 2}, "output": {"logprobs": 0}}
    played = {"text": "one two three", "interval": 0.01}
    responses = list(play(played, streaming=True, request_id="r", **fields))
    assert {response.request_id for response in responses} == {"r"}
    for index in (0, 1):
        parts = [getattr(each, each.WhichOneof("response")) for each in responses]
        *chunks, complete = [part for part in parts if part.sequence_index == index]
        expected = encode("one two three")
        assert [id for chunk in chunks for id in chunk.token_ids] == expected
        assert [entry.token_id for chunk in chunks for entry in chunk.logprobs] == expected
        assert complete.output_token_ids == expected
        assert [entry.token_id for entry in complete.logprobs] == expected
        assert (complete.finish_reason, complete.matched_token_id) == ("stop", EOS)
        assert complete.completion_tokens == 4
        assert complete.prompt_tokens == len(encode(script(**played)))


def test_stops(play, encode):
    one, two, three = encode("one two three")

    def outcome(**fields):
        (response,) = play("one two three", **fields)
        kind = response.complete.WhichOneof("matched_stop")
        matched = kind and getattr(response.complete, kind)
        return response.complete.output_token_ids, response.complete.finish_reason, matched

    assert outcome(stop=["e tw"]) == ([one, two], "stop", "e tw")
    assert outcome(stop_token_ids=[two]) == ([one], "stop", two)
    keeping = {"include_stop_token_in_output": True}
    assert outcome(stop_token_ids=[two], **keeping) == ([one, two], "stop", two)
    assert outcome(max_tokens=2) == ([one, two], "length", None)
    assert outcome(max_tokens=2**32 - 1) == ([one, two, three], "stop", EOS)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"sampling": {"beam_width": 2}}, "beam_width"),
        ({"sampling": {"no_repeat_ngram_size": 3}}, "no_repeat_ngram_size"),
        ({"sampling": {"temperature": float("nan")}}, "temperature"),
        ({"sampling": {"top_k": -2}}, "top_k"),
        ({"sampling": {"num_return_sequences": 2**32 - 1}}, "max_choices"),
        ({"output": {"return_context_logits": True}}, "return_context_logits"),
        ({"output": {"logprobs": -1}}, "logprobs"),
        ({"output": {"prompt_logprobs": 1}}, "prompt logprobs"),
        ({"cache_salt_id": 0}, "cache_salt_id"),
        ({"lookahead_config": {}}, "lookahead_config"),
        ({"lora_config": {"task_id": 0}}, "task_id"),
        ({"lora_config": {"weights": b"x"}}, "lora_config.weights"),
        ({"disaggregated_params": {"request_type": 1}}, "disaggregated_params"),
        ({"disaggregated_params": {"request_type": 7}}, "request_type"),
        ({"guided_decoding": {"guide": "a"}}, "guide_type"),
        ({"guided_decoding": {"guide_type": 2, "guide": "{"}}, "JSON"),
        ({"embedding_bias": [1.0]}, "embedding_bias"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"bad_token_ids": [10**6]}, "bad_token_ids"),
        ({"bad": [""]}, "bad"),
        ({"multimodal_input": {"image_data": [b"x"]}}, "image_data[0]"),
    ],
)
def test_a_mistake_is_named_before_any_response(play, fields, name):
    with refused(Code.INVALID_ARGUMENT, name):
        next(play("text", streaming=True, **fields))


@pytest.mark.parametrize(
    ("token_ids", "word"), [([], "input_token_ids"), ([10**6], "vocabulary"), ([1] * 9000, "9000")]
)
def test_a_bad_prompt_is_the_callers_mistake(stub, token_ids, word):
    with refused(Code.INVALID_ARGUMENT, word):
        next(stub.Generate(generate_request(token_ids)))


def test_a_value_that_asks_for_nothing_is_accepted(play):
    sampling = {"beam_width": 1, "length_penalty": 1, "no_repeat_ngram_size": 0, "top_k": -1}
    (response,) = play("text", sampling=sampling, arrival_time=1.0)
    assert response.complete.finish_reason == "stop"


def test_each_sampling_field_is_read_or_refused():
    """A newer protocol must not bring a field that is ignored in silence."""
    refusals = {path.removeprefix("sampling_config.") for path in UNSUPPORTED}
    fields = set(pb.SamplingConfig.DESCRIPTOR.fields_by_name)
    assert fields - refusals == SAMPLING_FIELDS | {"num_return_sequences"}


@pytest.mark.parametrize("streaming", [True, False])
def test_abort_ends_that_stream_and_no_other(server, stub, play, streaming):
    other = play(ENDLESS, request_id="q10", streaming=True)
    next(other)
    stream = play(ENDLESS, request_id="q1", streaming=streaming)
    wait_until(lambda: stub.Abort(pb.AbortRequest(request_id="q1")).success)
    with refused(Code.CANCELLED, "aborted"):
        list(stream)
    assert not stub.Abort(pb.AbortRequest(request_id="q1")).success
    assert stub.Abort(pb.AbortRequest(request_id="q10")).success
    server.wait_for_state("READY", 10)


def test_overload_asks_for_a_retry_and_a_cancelled_call_frees_its_places(server, play):
    stream = play(ENDLESS, sampling={"num_return_sequences": 4})
    server.wait_for_state("BUSY", 10)
    with refused(Code.RESOURCE_EXHAUSTED, "max_requests"):
        next(play("text"))
    stream.cancel()
    server.wait_for_state("READY", 10)


def test_a_failure_midway_never_looks_complete(play):
    kinds = set()
    with refused(Code.INTERNAL, "asked for an error"):
        for response in play({"text": "one two", "fault": "error"}, streaming=True):
            kinds.add(response.WhichOneof("response"))
    assert kinds == {"chunk"}


def test_information(stub):
    assert stub.HealthCheck(pb.HealthCheckRequest()).status == "OK"
    info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.model_id, info.max_seq_len, info.vocab_size) == ("smol", 8192, 49152)
    assert (info.hidden_size, info.num_layers, info.num_heads) == (576, 30, 9)
    assert "guided_decoding" in info.supported_features
    server_info = stub.GetServerInfo(pb.GetServerInfoRequest())
    assert (server_info.backend, server_info.world_size) == ("scripted", 1)


def test_the_tokenizer_comes_without_weights(stub, folder):
    chunks = list(stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    digests = [chunk.sha256 for chunk in chunks]
    assert digests == [""] * (len(chunks) - 1) + [hashlib.sha256(data).hexdigest()]
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert archive.read("tokenizer.json") == Path(folder, "tokenizer.json").read_bytes()
    assert all(name.endswith((".json", ".txt", ".jinja")) for name in archive.namelist())


def test_smg_waits_for_a_loading_worker_and_fetches_its_tokenizer(folder, encode):
    address = free_address()
    command = [RUN_SH, "--engine", "scripted", "--addr", address, "--model", folder, "--router"]
    command += ["--name", "late", "-o", "load_seconds:3", "-o", f"chat_template:{TEMPLATE}"]
    args = ["--model-path", "/from-worker", "--health-check-interval-secs", "1"]
    args += ["--worker-startup-check-interval", "1"]  # So that it asks during the load.
    with spawned(command), run_gateway([address], *args) as gateway:
        gateway.wait_for_workers(1)
        prompt = script("Hello")
        messages = [{"role": "user", "content": prompt}]
        reply = gateway.client.chat.completions.create(model="late", messages=messages)
    assert reply.choices[0].message.content == "Hello"
    assert reply.usage.prompt_tokens == len(encode(prompt))  # So it used the worker's template.


def test_without_a_token_the_model_is_fixed(server):
    for method in ("LoadModel", "Free"):
        with refused(Code.PERMISSION_DENIED, "token"):
            server.call(method)


def test_a_token_guards_all_but_health_and_a_freed_worker_asks_for_a_retry(folder, encode):
    with run_server("--model", folder, "--router", token="secret") as server:
        stub, metadata = Stub(server.channel, SERVICE), server.metadata
        for method in SERVICE.methods:
            with refused(Code.UNAUTHENTICATED):
                next(server.channel.unary_stream(f"/{SERVICE.full_name}/{method.name}")(b""))
        check = health_pb2.HealthCheckRequest(service=SERVICE.full_name)
        assert health_pb2_grpc.HealthStub(server.channel).Check(check).status == 1

        request = generate_request(encode(script(**ENDLESS)), streaming=True)
        stream = stub.Generate(request, metadata=metadata)
        next(stream)
        server.call("Free")
        with refused(Code.UNAVAILABLE, "unloaded"):
            list(stream)
        with refused(Code.UNAVAILABLE, "not loaded"):
            next(stub.Generate(request, metadata=metadata))
        assert "not loaded" in stub.HealthCheck(pb.HealthCheckRequest(), metadata=metadata).status
