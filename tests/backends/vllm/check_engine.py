"""vLLM's own traps, at the seam of a running engine. The rest is the conformance suite's."""

import asyncio
import json
import os
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import psutil
import pytest
import pytest_asyncio
import torch
import transformers
from msgspec.structs import replace

from enginebay.backends import start_engine
from enginebay.backends.vllm.logs import CONFIG_VARIABLE
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Feature, GenerateRequest, Media, PoolRequest, Sampling
from enginebay.common.engine.tensor import Tensor
from enginebay.common.errors import EngineDead, InvalidRequest, LoadError
from tests.backends.sglang.models import AUDIO, VIDEO, save_audio_model, save_vision_model
from tests.checkpoints import MINILM, SMOLLM, SMOLVLM, fetch

pytestmark = pytest.mark.asyncio(loop_scope="module")

CONTEXT = 512
TEXT = list(range(1000, 1140))  # One cache block of 128, and a little more.


async def load(model, folder, **engine_args):
    os.environ.pop(CONFIG_VARIABLE, None)  # It names the folder of an earlier load.
    config = resolve(ModelSpec(model=str(model), engine_args=engine_args), "vllm")
    return await start_engine(replace(config, scratch_dir=str(folder)))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def vlm(tmp_path_factory):
    small = {"size": {"longest_edge": 512}}
    folder = tmp_path_factory.mktemp("vllm")
    engine = await load(fetch(SMOLVLM), folder, max_model_len=CONTEXT, mm_processor_kwargs=small)
    yield engine
    await engine.close()


async def run(engine, token_ids=TEXT[:4], *, grammar=None, media=(), **fields):
    sampling = Sampling(**{"max_tokens": 1, "temperature": 0} | fields)
    request = GenerateRequest(token_ids=token_ids, sampling=sampling, grammar=grammar, media=media)
    return [step async for step in engine.generate(request)]


def output(steps):
    return [id for step in steps for id in step.token_ids]


async def test_scoring_reads_the_prefix_cache_and_gives_the_same_values(vlm):
    whole = (await run(vlm, TEXT, prompt_logprobs=1))[0].prompt.logprobs
    for start in (135, 128, 125):  # After the cached block, at its end, and inside it.
        prompt = (await run(vlm, TEXT, prompt_logprobs=1, prompt_logprobs_start=start))[0].prompt
        assert prompt.num_cached_tokens == 128
        for got, expected in zip(prompt.logprobs, whole[start - 1 :], strict=True):
            assert (got.token_id, got.top[0][0]) == (expected.token_id, expected.top[0][0])
            assert got.logprob == pytest.approx(expected.logprob, abs=1e-3)


async def test_a_grammar_ends_a_request_that_has_no_stop_token(vlm):
    steps = await run(vlm, grammar="start: <[1]> <[77]>", max_tokens=8, logprobs=0)
    assert (output(steps), steps[-1].finish_reason) == ([1, 77], "stop")
    assert [one.token_id for step in steps for one in step.logprobs] == [1, 77]


@pytest.mark.parametrize(
    ("grammar", "fields", "words"),
    [
        ("start: missing", {}, "missing"),
        ("start: <|no_such_token|>", {}, "no_such_token"),
        ("start: <[77]>", {"logit_bias": {77: float("-inf")}}, "could not go on"),
        # Thousands of live alternatives, which llguidance gives up on after the first token.
        ("start: <[77]> (" + "|".join(f'"a" "{n}"' for n in range(3000)) + ")", {}, "grammar"),
    ],
    ids=["undefined rule", "unknown token", "dead end", "too complex"],
)
async def test_a_failed_grammar_never_looks_like_an_answer(vlm, grammar, fields, words):
    with pytest.raises(InvalidRequest, match=words):
        await run(vlm, grammar=grammar, max_tokens=8, **fields)
    assert len(output(await run(vlm))) == 1


async def test_a_refused_request_does_not_spoil_its_image_for_the_next(vlm):
    media = (Media("image", Tensor.from_numpy(np.zeros((32, 32, 3), np.uint8)), "black"),)
    placeholder = vlm._llm.get_tokenizer().convert_tokens_to_ids("<image>")
    with pytest.raises(InvalidRequest, match="context"):
        await run(vlm, [placeholder, *range(1000, 980 + CONTEXT)], media=media)
    steps = await run(vlm, [placeholder, 1000], media=media)
    assert (steps[0].prompt.num_tokens, len(output(steps))) == (68, 1)


def assert_children_stay_in_the_group_and_on_loopback():
    children = psutil.Process().children(recursive=True)
    assert {os.getpgid(child.pid) for child in children} == {os.getpgid(0)}
    sockets = [one for child in children for one in child.net_connections()]
    assert all(ip_address(one.laddr.ip).is_loopback for one in sockets if one.status == "LISTEN")


async def test_children(vlm):
    assert_children_stay_in_the_group_and_on_loopback()


async def test_death_is_noticed_while_idle(vlm):
    """The last test on this engine."""
    children = psutil.Process().children()
    next(child for child in children if "EngineCore" in child.name()).kill()
    assert "killed" in await asyncio.wait_for(vlm.wait_dead(), 10)
    with pytest.raises(EngineDead):
        await run(vlm)


async def test_a_failed_load_has_the_cause_from_the_engines_process(tmp_path):
    with pytest.raises(LoadError, match="KV cache"):
        await load(fetch(SMOLLM), tmp_path, max_model_len=8192, kv_cache_memory_bytes=8 << 20)


async def assert_as_transformers(folder, model, inputs, token_ids, media=(), **engine_args):
    expected = model.generate(
        **inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    chosen = expected.sequences[0, -4:]
    logprobs = torch.cat(expected.logits).log_softmax(dim=-1)[range(4), chosen]
    engine = await load(folder, folder, max_model_len=CONTEXT, **engine_args)
    try:
        steps = await run(engine, token_ids, media=media, max_tokens=4, logprobs=0)
        assert_children_stay_in_the_group_and_on_loopback()
    finally:
        await engine.close()
    assert output(steps) == chosen.tolist()
    assert steps[0].prompt.num_tokens == inputs["input_ids"].shape[1]
    found = [one.logprob for step in steps for one in step.logprobs]
    assert found == pytest.approx(logprobs.tolist(), abs=5e-3)


async def test_video(tmp_path):
    model, processor = save_vision_model(tmp_path)
    frames = np.random.default_rng(0).integers(0, 256, (4, 336, 336, 3), np.uint8)
    text = f"{VIDEO}What happens?"
    metadata = {"total_num_frames": 4, "fps": 2.0, "frames_indices": [0, 1, 2, 3]}
    inputs = processor(text=[text], videos=[frames], video_metadata=[metadata], return_tensors="pt")
    media = (Media("video", Tensor.from_numpy(frames), "noise", 2.0),)
    await assert_as_transformers(tmp_path, model, inputs, processor.tokenizer.encode(text), media)


async def test_audio(tmp_path):
    model, processor = save_audio_model(tmp_path)
    text, samples = f"{AUDIO}Who speaks?", np.sin(np.arange(8000, dtype=np.float32) / 9)
    inputs = processor(text=[text], audio=[samples], sampling_rate=16000, return_tensors="pt")
    media = (Media("audio", Tensor.from_numpy(samples), "tone", 16000.0),)
    await assert_as_transformers(tmp_path, model, inputs, processor.tokenizer.encode(text), media)


async def test_two_ranks(tmp_path):
    model, _ = save_vision_model(tmp_path)
    inputs = {"input_ids": torch.tensor([TEXT])}
    await assert_as_transformers(tmp_path, model, inputs, TEXT, tensor_parallel_size=2)


async def test_a_pickled_dense_layer_and_a_longer_input_are_applied(tmp_path):
    folder = tmp_path / "model"
    (folder / "2_Dense").mkdir(parents=True)
    for path in Path(fetch(MINILM)).iterdir():
        if path.name != "modules.json":
            (folder / path.name).symlink_to(path)
    modules = json.loads(Path(fetch(MINILM), "modules.json").read_text())
    modules.insert(2, {"path": "2_Dense", "type": "sentence_transformers.base.modules.dense.Dense"})
    (folder / "modules.json").write_text(json.dumps(modules))
    linear = torch.nn.Linear(384, 8)
    weights = torch.nn.ModuleDict({"linear": linear}).state_dict()
    torch.save(weights, folder / "2_Dense/pytorch_model.bin")
    sizes = {"in_features": 384, "out_features": 8, "activation_function": "torch.nn.Tanh"}
    (folder / "2_Dense/config.json").write_text(json.dumps(sizes))
    token_ids = list(range(2000, 2402))  # The checkpoint's own length is 256.
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder)(torch.tensor([token_ids]))[0][0]
        expected = torch.nn.functional.normalize(linear(states.mean(0)).tanh(), dim=0)
    engine = await load(folder, tmp_path, max_model_len=512, dtype="float32")
    try:
        vector = await engine.pool(PoolRequest(output=Feature.EMBED, token_ids=token_ids))
    finally:
        await engine.close()
    np.testing.assert_allclose(vector.to_numpy(), expected, atol=1e-3)
