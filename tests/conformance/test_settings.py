"""Settings of LocalAI's that each engine gets in its own terms."""

import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from enginebay.services.localai import backend_pb2 as pb
from tests.checkpoints import SMOLLM, fetch, reference_tokenizer
from tests.harness import chat, raw

PROMPT = "The first five prime numbers, in order from the smallest to the largest, are"
ANSWER = " two, three, five, seven and eleven."
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
CASES = {
    "yarn": (
        {"RopeScaling": "yarn", "RopeFreqScale": 0.25, "YarnAttnFactor": 1.1, "YarnBetaFast": 512},
        YARN | {"attention_factor": 1.1 * (1 + 0.1 * math.log(4)), "beta_fast": 512.0},
    ),
    "linear": (
        {"RopeFreqScale": 0.5, "RopeFreqBase": 5e4},
        {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4},
    ),
}


@torch.no_grad()
def expected_logprob(rope):
    rope = {"rope_theta": 1e5} | rope
    model = AutoModelForCausalLM.from_pretrained(
        fetch(SMOLLM), dtype=torch.float32, rope_parameters=rope
    )
    tokenizer = reference_tokenizer(fetch(SMOLLM))
    start, ids = len(tokenizer.encode(PROMPT)), torch.tensor(tokenizer.encode(PROMPT + ANSWER))
    logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, ids[start:, None]).sum().item()


@pytest.mark.slow
@pytest.mark.parametrize(("fields", "rope"), CASES.values(), ids=CASES)
def test_rope_fields_reach_the_model(load, fields, rope):
    server = load(SMOLLM, MaxModelLen=8300, **fields)  # Past the checkpoint's own window.
    (score,) = server.call("Score", pb.ScoreRequest(prompt=PROMPT, candidates=[ANSWER])).candidates
    assert score.log_prob == pytest.approx(expected_logprob(rope), abs=0.02)
    assert abs(score.log_prob - expected_logprob({"rope_type": "default"})) > 0.2


@pytest.mark.slow
def test_a_draft_model_changes_no_answer_and_survives_localais_min_p(load, engine):
    if engine == "sglang":
        pytest.skip("speculation needs SGLang's compiled kernels")
    request = raw(PROMPT, Tokens=8, Temperature=0.7, TopK=1, MinP=0.01)
    expected = load(SMOLLM, MaxModelLen=512).predict(request).message
    server = load(SMOLLM, MaxModelLen=512, DraftModel=fetch(SMOLLM))
    assert server.predict(request).message == expected
    assert "draft_model" in server.log


@pytest.mark.slow
def test_a_fine_tune_that_names_its_base_models_end_token_stops(load, tmp_path):
    for file in Path(fetch(SMOLLM)).iterdir():
        if file.name.endswith(("config.json", "tokens_map.json")):
            settings = json.loads(file.read_text())
            key, end = (
                ("eos_token", "<|endoftext|>") if "token" in file.name else ("eos_token_id", 0)
            )
            (tmp_path / file.name).write_text(json.dumps(settings | {key: end}))
        else:
            (tmp_path / file.name).symlink_to(file)
    server = load(SMOLLM, ModelFile=str(tmp_path), MaxModelLen=512)
    for grammar in ("", "root ::= [^<]+"):
        answer = server.predict(chat("What is the capital of France?", Tokens=40, Grammar=grammar))
        assert "Paris" in answer.message and "<|im_" not in answer.message and answer.tokens < 40
