"""Which path a model takes, what a second load skips, and the checkpoints that must not load."""

import asyncio
import json
import logging
import os
import shutil
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from enginebay.backends.transformers import runtimes
from enginebay.backends.transformers.loop import cores
from enginebay.backends.transformers.native import library, models
from enginebay.common import cache
from enginebay.common.errors import EngineError, LoadError
from tests.backends.transformers.helpers import ask, greedy, random_prompt, reference_model
from tests.harness import chat, raw, run_server, wait_until
from tests.tiny_models import build_text_model


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def edit(tiny, tmp_path):
    """A copy of the tiny Llama, whose tensors a function has changed, with more in its config."""

    def edit(change=lambda _: None, **config):
        folder = Path(shutil.copytree(tiny("llama", torch.bfloat16), tmp_path / "edited"))
        change(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "new", {"format": "pt"})
        (folder / "new").replace(folder / "model.safetensors")
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        return str(folder)

    return edit


def is_compiled(engine):
    return engine.info.runtime == "compiled"


@pytest.mark.parametrize("variant", library.supported_variants())
async def test_each_instruction_set_can_be_forced(load, tiny, variant):
    engine = await load(folder := tiny("qwen3", torch.bfloat16), cpu_kernels=variant)
    assert engine.stepper.runner.program.kernels.variant == variant
    prompt = random_prompt(20)
    assert (await ask(engine, prompt)).token_ids == greedy(reference_model(folder), prompt)


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}},
        {"sliding_window": 20},  # Llama has no such setting, so it must change nothing.
    ],
)
async def test_a_familys_options_reach_the_step(load, tmp_path, config):
    folder = build_text_model(tmp_path / "model", dtype=torch.float16, **config)
    engine, prompt = await load(folder), random_prompt(60)
    assert is_compiled(engine)
    model = reference_model(folder)
    expected = model(torch.tensor([prompt]), use_cache=False).logits[0, -1].log_softmax(0).max()
    (logprob,) = (await ask(engine, prompt, 1, logprobs=0)).logprobs
    assert logprob.logprob == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
async def test_by_default_no_logprob_depends_on_the_neighbours(load, tiny, quantization):
    folder = tiny("llama", torch.bfloat16)
    engine = await load(folder, dtype=None, quantization=quantization, max_num_batched_tokens=24)
    assert is_compiled(engine)
    assert engine.info.dtype == "bfloat16"
    prompts = [random_prompt(length) for length in (3, 9, 17, 30, 44, 70)]
    together = await asyncio.gather(*(ask(engine, each, 24, logprobs=2) for each in prompts))
    for prompt, reply in zip(prompts, together, strict=True):
        assert (await ask(engine, prompt, 24, logprobs=2)).logprobs == reply.logprobs


async def test_a_change_to_the_bindings_outdates_the_cache(load, tiny, own_cache, monkeypatch):
    await load(tiny())
    stamp = cache._stamp
    monkeypatch.setattr(cache, "_stamp", lambda path: path.name != "program.py" and stamp(path))
    await load(tiny())
    assert len(list(own_cache.glob("compiled-*"))) == 2


async def test_a_second_load_neither_checks_nor_converts(load, tiny, own_cache, monkeypatch):
    first = await ask(await load(tiny(), quantization="int4"), [1, 2], logprobs=0)
    with monkeypatch.context() as patch:
        patch.setattr(runtimes, "verify_apart", pytest.fail)
        patch.delattr(library.Kernels, "quantize")
        second = await ask(await load(tiny(), quantization="int4"), [1, 2], logprobs=0)
    for entry in own_cache.glob("*-*"):
        (own_cache / "cut").write_bytes(entry.read_bytes()[:100])
        (own_cache / "cut").replace(entry)
    after_damage = await ask(await load(tiny(), quantization="int4"), [1, 2], logprobs=0)
    shutil.rmtree(own_cache)
    own_cache.write_text("not a folder")
    uncached = await ask(await load(tiny(), quantization="int4"), [1, 2], logprobs=0)
    assert first.logprobs == second.logprobs == after_damage.logprobs == uncached.logprobs


@pytest.mark.parametrize(
    "cause", ["activation", "no compiled kernels", "own logits", "cpu_kernels"]
)
async def test_torch_serves_and_the_log_says_why(load, edit, own_cache, monkeypatch, caplog, cause):
    folder = edit(hidden_act="relu" if cause == "activation" else "silu")
    if cause == "no compiled kernels":
        monkeypatch.setattr(library, "VARIANTS", ())
    if cause == "own logits":
        monkeypatch.setitem(models.FAMILIES, "llama", models.Granite)
    with caplog.at_level(logging.INFO, "enginebay"):
        engine = await load(folder, cpu_kernels=cause != "cpu_kernels")
    assert not is_compiled(engine)
    assert any("runs on torch, because" in line and cause in line for line in caplog.messages)
    assert (await ask(engine, [1, 2])).token_ids == greedy(reference_model(folder), [1, 2])


DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda tensors: tensors.pop(DOWN), {}, f"lacks the weights {DOWN}"),
        (lambda tensors: tensors.pop("lm_head.weight"), {}, "lacks the weights lm_head.weight"),
        (lambda tensors: tensors.update({DOWN: torch.ones(3, 4)}), {}, f"{DOWN} has the shape"),
        (len, {"quantization_config": {"quant_method": "awq"}}, "awq.*install gptqmodel.*vllm"),
        (
            len,
            {"quantization_config": {"quant_method": "gptq", "bits": 4}},
            "gptqmodel and optimum",
        ),
        (
            len,
            {"quantization_config": {"quant_method": "compressed-tensors"}},
            "install compressed",
        ),
    ],
)
async def test_a_checkpoint_that_cannot_serve_fails_by_name(load, edit, change, config, message):
    with pytest.raises(LoadError, match=message):
        await load(edit(change, **config))


async def test_a_cut_file_fails_the_load(load, edit):
    path = Path(folder := edit(), "model.safetensors")
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(LoadError, match="cannot load"):
        await load(folder)


async def test_a_token_that_gives_nan_harms_only_its_request(load, edit):
    folder = edit(lambda tensors: tensors["model.embed_tokens.weight"][270].fill_(torch.nan))
    engine, prompt = await load(folder), random_prompt(20)
    assert is_compiled(engine)
    bad, good = await asyncio.gather(
        ask(engine, [270, *prompt]), ask(engine, prompt), return_exceptions=True
    )
    assert type(bad) is EngineError
    assert good.token_ids == greedy(reference_model(folder), prompt)
    assert (await ask(engine, prompt[::-1])).token_ids == greedy(
        reference_model(folder), prompt[::-1]
    )


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (
            "2:memory:/x\n1:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
    ],
)
def test_a_containers_quota_is_read(tmp_path, membership, files, expected):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.cpu_quota(tmp_path, tmp_path / "own") == expected


def test_threads_keep_within_the_setting_the_mask_and_the_quota(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    for wanted, mask, quota, expected in [
        *((None, 64, None, 32), (48, 64, None, 48), (48, 6, None, 6), (None, 6, 3, 3))
    ]:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, n=mask: range(n), raising=False)
        monkeypatch.setattr(cores, "cpu_quota", lambda n=quota: n)
        assert cores.count_threads(wanted) == expected


def test_a_server_imports_little_and_its_engine_sleeps_when_idle(tiny, own_cache):
    folder = tiny("llama", torch.bfloat16)
    with run_server("--model", folder, engine="transformers") as server:
        assert server.predict(raw("a", Tokens=4, IgnoreEOS=True)).tokens == 4
        assert "checking the compiled step against transformers" in server.log
        engine = server.engine_process()
        assert not [each.path for each in engine.memory_maps() if "libtorch" in each.path]

        def is_asleep():
            before = engine.cpu_times()
            time.sleep(0.2)
            return engine.cpu_times() == before

        wait_until(is_asleep)
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    with run_server("--model", folder, engine="transformers", env=env) as server:
        assert server.predict(chat("a", Tokens=4, IgnoreEOS=True)).tokens == 4
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
        assert "numpy" in imported
        assert not imported & {"torch", "transformers", "huggingface_hub"}
