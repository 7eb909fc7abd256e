"""What Backend cannot express, through the router protocol: the seam with both ends left off."""

import re

import pytest
from smg_grpc_proto import trtllm_service_pb2 as trtllm

from enginebay.services.grpc.rpc import Stub
from tests.harness import Code, refused


def generate(server, token_ids, max_tokens=1, temperature=0, sampling=None, **fields):
    request = trtllm.GenerateRequest(
        request_id="seam",
        tokenized={"input_token_ids": token_ids},
        max_tokens=max_tokens,
        sampling_config={"temperature": temperature, **(sampling or {})},
        **fields,
    )
    stub = Stub(server.channel, trtllm.DESCRIPTOR.services_by_name["TrtllmService"])
    (response,) = stub.Generate(request, metadata=server.metadata)
    return response.complete


def test_prompt_logprobs_are_those_of_transformers(smollm, reference):
    token_ids = reference.encode("The capital of France is Paris.")
    generate(smollm, token_ids)  # A cached prefix must not hide them.
    complete = generate(smollm, token_ids, output_config={"prompt_logprobs": 2})
    rows = reference.logits(token_ids[:1], token_ids[1:]).log_softmax(-1)
    entries = complete.prompt_logprobs[-len(rows) :]
    assert [entry.token_id for entry in entries] == token_ids[1:]
    for entry, row in zip(entries, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=2e-3)
        assert [top.token_id for top in entry.top_logprobs] == row.topk(2).indices.tolist()


def test_a_repeated_prefix_is_counted_as_cached_and_answers_alike(smollm, reference):
    token_ids = reference.encode("Cached. " + "One more line for the prefix cache. " * 18)
    first, second = (generate(smollm, token_ids, 3) for _ in range(2))
    assert first.cached_tokens < 16
    assert 128 <= second.cached_tokens < len(token_ids)
    assert first.output_token_ids == second.output_token_ids


def test_a_regex_is_enforced(smollm, reference):
    pattern = r"\d{3}-[A-F]{2}"
    guide = {"guide_type": "GUIDE_TYPE_REGEX", "guide": pattern}
    complete = generate(smollm, reference.encode("Hello"), 20, guided_decoding=guide)
    assert re.fullmatch(pattern, reference.decode(complete.output_token_ids))
    assert complete.finish_reason == "stop"


def test_min_tokens_holds_back_the_end(smollm, reference):
    token_ids = reference.encode_chat("What is the capital of France?")
    natural = generate(smollm, token_ids, 40).completion_tokens
    held = generate(smollm, token_ids, natural + 2, sampling={"min_tokens": natural + 2})
    assert held.completion_tokens == natural + 2


def test_an_id_outside_the_vocabulary_never_reaches_the_engine(smollm):
    with refused(Code.INVALID_ARGUMENT, "49152", "vocabulary"):
        generate(smollm, [1, 49152])
    assert generate(smollm, [1, 49151]).completion_tokens == 1
