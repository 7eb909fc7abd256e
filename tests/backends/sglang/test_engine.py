"""The patches, in a real SGLang, against transformers. Tests with a load of their own are slow."""

import asyncio
import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import pytest_asyncio
import torch

from enginebay.backends.process.handle import EngineProcess, merge_steps
from enginebay.backends.shared.tensors import from_torch
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import GenerateRequest, Media, Sampling
from enginebay.common.engine.tensor import Tensor
from enginebay.common.errors import InvalidRequest, LoadError
from tests.backends.sglang.models import AUDIO, IMAGE, VIDEO, save_audio_model, save_vision_model
from tests.harness import ROOT

pytestmark = [pytest.mark.engines, pytest.mark.asyncio(loop_scope="module")]

ENVIRONMENT = ROOT / ".venvs" / "sglang"
PROMPT = [504, 3575, 282, 4649, 314]
EOS = 2
CONTEXT = 512


@contextlib.asynccontextmanager
async def running(folder, **engine_args):
    script = 'set -a; [ ! -f "$0" ] || . "$0"; env -0'
    lines = subprocess.check_output(
        ["bash", "-c", script, ENVIRONMENT / "enginebay.env"], text=True
    )
    with (
        mock.patch.dict(os.environ, (line.split("=", 1) for line in lines.split("\0") if line)),
        mock.patch.object(sys, "executable", str(ENVIRONMENT / "bin" / "python")),
    ):
        spec = ModelSpec(model=str(folder), engine_args=engine_args)
        engine = await EngineProcess.start(resolve(spec, "sglang"))
    try:
        yield engine
    finally:
        await engine.close()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    model, processor = save_vision_model(folder)
    arguments = {"max_model_len": CONTEXT, "enable_prompt_embeds": True, "page_size": "1"}
    async with running(folder, **arguments) as engine:
        yield SimpleNamespace(engine=engine, model=model, processor=processor, folder=folder)


async def generate(engine, token_ids=PROMPT, request=None, **fields):
    sampling = Sampling(**{"temperature": 0.0, "max_tokens": 4, "logprobs": 0} | fields)
    request = GenerateRequest(token_ids=token_ids, sampling=sampling, **request or {})
    return merge_steps([step async for step in engine.generate(request)])


def assert_as_transformers(step, model, inputs=None, **options):
    inputs = inputs or {"input_ids": torch.tensor([PROMPT])}
    expected = model.generate(
        **inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options
    )
    token_ids = expected.sequences[0, -4:]
    logprobs = torch.cat(expected.logits).log_softmax(dim=-1)[range(4), token_ids]
    assert step.token_ids == token_ids.tolist()
    assert step.prompt.num_tokens == inputs["input_ids"].shape[1]
    assert [entry.logprob for entry in step.logprobs] == pytest.approx(logprobs.tolist(), abs=2e-3)


def with_media(text, modality, array, rate=0.0):
    return {"text": text, "media": (Media(modality, Tensor.from_numpy(array), "", rate),)}


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


async def test_the_repetition_penalty_sees_the_prompt_and_logprobs_do_not_see_it(loaded):
    step = await generate(loaded.engine, repetition_penalty=0.05)
    assert step.token_ids[0] in PROMPT
    assert_as_transformers(step, loaded.model, repetition_penalty=0.05)


async def test_only_the_given_ids_stop_a_request(loaded):
    past_eos = await generate(loaded.engine, logit_bias={EOS: 100.0}, stop_token_ids=(7,))
    assert (past_eos.token_ids, past_eos.finish_reason) == ([EOS] * 4, "length")
    held = await generate(loaded.engine, logit_bias={7: 100.0}, stop_token_ids=(7,), min_tokens=2)
    assert (held.token_ids.index(7), held.finish_reason) == (2, "stop")


async def test_a_complete_grammar_ends_in_spite_of_min_tokens(loaded):
    fields = {"temperature": 1.0, "min_tokens": 4, "stop_token_ids": (EOS,)}
    step = await generate(loaded.engine, request={"grammar": 'start: "a"'}, **fields)
    assert step.token_ids == [*loaded.processor.tokenizer.encode("a"), EOS]


@pytest.mark.parametrize(
    "grammar",
    [
        "start: undefined",
        # It compiles, and passes llguidance's limit on parser items after its first token.
        'start: "a" big\nbig: '
        + " | ".join(f"r{n}" for n in range(3000))
        + "".join(f'\nr{n}: "b" "{n}" | "c" r{n}' for n in range(3000)),
    ],
    ids=["invalid", "too complex"],
)
async def test_a_failing_grammar_is_the_callers_error(loaded, grammar):
    with pytest.raises(InvalidRequest, match="grammar"):
        await generate(loaded.engine, request={"grammar": grammar}, stop_token_ids=(EOS,))


async def test_input_embeddings_share_a_batch_and_stay_out_of_the_cache(loaded):
    rows = loaded.model.get_input_embeddings().weight[PROMPT]
    filler = [0] * len(PROMPT)
    embedded, beside = await asyncio.gather(
        generate(loaded.engine, [], {"embeddings": from_torch(rows)}),
        generate(loaded.engine, PROMPT),
    )
    assert_as_transformers(embedded, loaded.model)
    assert_as_transformers(beside, loaded.model)
    after = await generate(loaded.engine, filler)
    assert_as_transformers(after, loaded.model, {"input_ids": torch.tensor([filler])})


async def test_the_context_is_usable_to_its_last_token(loaded):
    assert loaded.engine.info.context_length == CONTEXT
    step = await generate(loaded.engine, [9] * (CONTEXT - 1), max_tokens=None)
    assert (len(step.token_ids), step.finish_reason) == (1, "length")


@pytest.mark.parametrize("seed", [0, 1])
async def test_an_image(loaded, seed):
    text, image = f"{IMAGE}What is this?", noise(seed, 56, 84, 3)
    step = await generate(loaded.engine, request=with_media(text, "image", image))
    inputs = loaded.processor(text=[text], images=[image], return_tensors="pt")
    assert_as_transformers(step, loaded.model, inputs)


async def test_an_image_that_expands_beyond_the_context_is_refused(loaded):
    with pytest.raises(InvalidRequest, match=f"context holds {CONTEXT}"):
        await generate(loaded.engine, request=with_media(IMAGE, "image", noise(0, 700, 700, 3)))


async def test_a_video(loaded):
    text, frames = f"{VIDEO}What happens?", noise(0, 4, 336, 336, 3)
    step = await generate(loaded.engine, request=with_media(text, "video", frames, rate=2.0))
    metadata = {"total_num_frames": 4, "fps": 2.0, "frames_indices": [0, 1, 2, 3]}
    inputs = loaded.processor(
        text=[text], videos=[frames], video_metadata=[metadata], return_tensors="pt"
    )
    assert_as_transformers(step, loaded.model, inputs)


async def test_an_idle_engine_notices_that_its_scheduler_is_gone(loaded):
    """Last of the tests on this engine."""
    processes = psutil.Process().children(recursive=True)
    (scheduler,) = [process for process in processes if process.name().startswith("sglang::sched")]
    scheduler.kill()
    assert "scheduler" in await asyncio.wait_for(loaded.engine.wait_dead(), 10)


@pytest.mark.slow
async def test_audio(tmp_path):
    model, processor = save_audio_model(tmp_path)
    # SGLang does not mask the padding of the 30 s window, so only a full one equals transformers.
    text, samples = f"{AUDIO}Who speaks?", np.sin(np.arange(30 * 16000, dtype=np.float32) / 9)
    async with running(tmp_path) as engine:
        step = await generate(engine, request=with_media(text, "audio", samples, rate=16000.0))
    inputs = processor(text=[text], audio=[samples], sampling_rate=16000, return_tensors="pt")
    assert_as_transformers(step, model, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine_args", "cause"),
    [
        ({}, "SafetensorError"),
        ({"max_total_token": 9}, "did you mean 'max_total_tokens'"),
        ({"page_size": "many"}, "page_size cannot be 'many'"),
    ],
)
async def test_a_failed_load_gives_its_cause(tmp_path, engine_args, cause):
    save_vision_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(LoadError, match=cause):
        async with running(tmp_path, **engine_args):
            pass
