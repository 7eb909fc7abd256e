"""A real language-only SGLang, fed by our encoders, against transformers end to end.

SGLang encodes images by itself when it loses its encoders, and answers correctly. So each check
counts the Encode calls, and an encoder that sends zeros must change the answer.
"""

import contextlib
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

from enginebay.services.localai.client import free_address
from tests.harness import call_http, raw, run_server, wait_until
from tests.services.encoder.support import build_checkpoint, data_uri, picture

pytestmark = pytest.mark.engines

NUM_TOKENS = 5
SIZES = [(96, 64), (200, 150), (64, 128)]
SEEDS = itertools.count()
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class Prefill:
    def __init__(self, server, folder, bootstrap, encoder):
        self._server, self._folder, self._bootstrap = server, folder, bootstrap
        self._encoders = [encoder]

    def use(self, *encoders):
        """Change encoders through SGLang's own registry, which saves a start."""
        changes = [("DELETE", "unregister", each) for each in self._encoders]
        for method, verb, encoder in [*changes, *(("POST", "register", e) for e in encoders)]:
            body = {"url": f"grpc://{encoder.address}"}
            url = f"http://{self._bootstrap}/{verb}_encoder_url"
            assert call_http(method, url, json=body).status == 200
        self._encoders = encoders

    def compare(self, num_images):
        """Whether the tokens equal transformers', and the largest gap between logprobs."""
        images = [picture(next(SEEDS), *size) for size in SIZES[:num_images]]
        prompt = "Look: " + "<|vision_start|><|image_pad|><|vision_end|>" * num_images + " So?"
        expected = self._num_calls() + min(num_images, len(self._encoders))
        fields = {"Tokens": NUM_TOKENS, "IgnoreEOS": True, "Logprobs": 1}
        actual = self._server.predict(raw(prompt, Images=map(data_uri, images), **fields)).logprobs
        wait_until(lambda: self._num_calls() == expected, 5)
        token_ids, logprobs = self._reference(prompt, images)
        gap = max(
            abs(entry["logprob"] - each) for entry, each in zip(actual, logprobs, strict=True)
        )
        return [entry["id"] for entry in actual] == token_ids, gap

    def _num_calls(self):
        return sum(len(re.findall(r" encode id=\S+ finish=done", e.log)) for e in self._encoders)

    @torch.inference_mode()
    def _reference(self, prompt, images):
        processor = hf.AutoProcessor.from_pretrained(self._folder)
        output = hf.AutoModelForImageTextToText.from_pretrained(self._folder).generate(
            **processor(text=[prompt], images=images, return_tensors="pt"),
            max_new_tokens=NUM_TOKENS,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        return best.indices.tolist(), best.values.tolist()


@contextlib.contextmanager
def run_prefill(folder, transfer, encoder):
    bootstrap = free_address()
    engine_args = {
        "language_only": True,
        "encoder_urls": [f"grpc://{encoder.address}"],
        "encoder_transfer_backend": transfer,
        "encoder_bootstrap_port": int(bootstrap.rpartition(":")[2]),
    }
    args = ("--model", folder, "--engine-args", json.dumps(engine_args))
    with run_server(*args, engine="sglang") as server:
        yield Prefill(server, folder, bootstrap, encoder)


def run_encoder(folder, *args, engine="transformers"):
    return run_server("--model", folder, "--encoder", *args, engine=engine, env=ONE_THREAD)


def check_right_answers(prefill):
    for num_images in (1, 3):
        is_equal, gap = prefill.compare(num_images)
        assert is_equal
        assert gap < 1e-2


def check_the_control(prefill, blind):
    prefill.use(blind)
    is_equal, gap = prefill.compare(3)
    assert not is_equal
    assert gap > 0.1


@pytest.mark.parametrize(
    ("transfer", "family"),
    [
        ("zmq_to_scheduler", "qwen3_vl"),
        ("zmq_to_tokenizer", "qwen2_5_vl"),
        pytest.param("zmq_to_scheduler", "qwen2_vl", marks=pytest.mark.slow),
    ],
)
def test_embedded_encoders(tmp_path, transfer, family):
    folder = build_checkpoint(tmp_path / "model", family)
    folders = [folder, folder, build_checkpoint(tmp_path / "blind", family, is_blind=True)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        first, second, blind = pool.map(stack.enter_context, map(run_encoder, folders))
        prefill = stack.enter_context(run_prefill(folder, transfer, first))
        check_right_answers(prefill)
        prefill.use(first, second)
        check_right_answers(prefill)
        check_the_control(prefill, blind)


@pytest.mark.slow
def test_sglangs_own_encoder(tmp_path):
    folder = build_checkpoint(tmp_path / "model", "qwen2_5_vl")
    with (
        run_encoder(folder, engine="sglang") as encoder,
        run_encoder(build_checkpoint(tmp_path / "blind", "qwen2_5_vl", is_blind=True)) as blind,
        run_prefill(folder, "zmq_to_scheduler", encoder) as prefill,
    ):
        check_right_answers(prefill)
        check_the_control(prefill, blind)
