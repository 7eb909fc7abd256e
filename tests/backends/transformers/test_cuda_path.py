"""The CUDA path's logic, on a CPU: Triton's interpreter runs the kernels, and replay is a rerun."""

import asyncio
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from enginebay.backends.transformers.batch.sequence import Chunk, Sequence
from enginebay.backends.transformers.hf.load import decoder
from enginebay.backends.transformers.hf.paged import attention
from enginebay.backends.transformers.hf.paged.chunk_reader import ChunkReader
from enginebay.backends.transformers.hf.paged.fused_layer import fuse_layers
from enginebay.backends.transformers.hf.paged.kv_cache import KVCache, LayerSpec
from tests.backends.transformers.helpers import (
    ask,
    capture_graphs,
    greedy,
    random_prompt,
    reference_model,
)
from tests.tiny_models import DECODER


@pytest.fixture
def kernel(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # torch has imported Triton by now, so its library functions must be declared again.
    for module in (triton.language, triton.language.standard):
        for name, value in list(vars(module).items()):
            if isinstance(value, triton.JITFunction):
                monkeypatch.setattr(module, name, triton.jit(value.fn))
    from enginebay.backends.transformers.hf.cuda import attention as module

    monkeypatch.setattr(module, "MAX_SHARES", 2)
    return module.TritonAttention.for_chunks


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "dtype", "extras"),
    [
        (6, 2, 24, None, torch.float32, {"sinks": torch.arange(6.0) - 2}),
        (2, 2, 16, 9, torch.float32, {"softcap": 0.5}),
        (2, 1, 16, 16, torch.float32, {"is_chunked": True, "is_latent": True}),
        (4, 1, 64, None, torch.float16, {}),
    ],
)
@pytest.mark.parametrize(
    ("sizes", "num_programs"), [((1, 1, 1), 512), ((1, 19, 22), 512), ((1, 5, 3), 1)]
)
def test_attention_equals_torch(
    kernel, monkeypatch, heads, kv_heads, dim, window, dtype, extras, sizes, num_programs
):
    monkeypatch.setattr(f"{kernel.__module__}.TARGET_PROGRAMS", num_programs)
    torch.manual_seed(0)
    spec = LayerSpec(heads, kv_heads, dim, 0.2, window, dtype, **extras)
    cache = KVCache([spec], 60, 4, torch.device("cpu"))
    (layer,) = cache.layers
    chunks = []
    for tensor in (layer.keys, layer.values):
        tensor.fill_(torch.nan)
    for blocks, length, size in zip(torch.randperm(60).split(20), (1, 75, 22), sizes, strict=True):
        chunks.append(Chunk(Sequence([], blocks=blocks.tolist()), length - size, length, 1))
        slots = cache.slot_tensor(blocks.tolist(), 0, length)
        for tensor in (layer.keys, layer.values):
            tensor[:, :, slots] = torch.randn(1, kv_heads, length, dim, dtype=dtype)
    query = torch.randn(1, heads, sum(sizes), dim, dtype=dtype)
    parts = zip(chunks, query.split(sizes, 2), strict=True)
    expected = torch.cat([ChunkReader(cache, chunk)(part, layer) for chunk, part in parts], 1)
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    assert torch.allclose(kernel(cache, chunks)(query, layer), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("qwen3", {"attention_bias": True}),
        ("granite", {"mlp_bias": True, "residual_multiplier": 0.3}),
        ("smollm3", {"no_rope_layers": [0]}),
    ],
)
@torch.no_grad()
def test_the_triton_layer_equals_the_models_own(kernel, monkeypatch, model_type, fields):
    from enginebay.backends.transformers.hf.cuda import layer_kernels as layer
    from enginebay.backends.transformers.hf.cuda.layer import TritonLayer

    # No size is a multiple of a tile's.
    monkeypatch.setattr(layer, "ROWS", 16)
    monkeypatch.setattr(layer, "TILE", 16)
    shape = {"hidden_size": 36, "intermediate_size": 42, "num_attention_heads": 3, "head_dim": 12}
    shape |= {"num_key_value_heads": 1, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **DECODER | shape | fields)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention.NAME)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.uniform_(0.5, 1.5)
    prompts = [torch.tensor([random_prompt(length)]) for length in (1, 3)]
    with attention.attending(attention.attend_uncached):
        expected = [model(ids, use_cache=False).logits for ids in prompts]
        fuse_layers(model, TritonLayer)
        actual = [model(ids, use_cache=False).logits for ids in prompts]
    assert type(model.model.layers[0]) is TritonLayer
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize(("capability", "shared_kib"), [(86, 99), (90, 227)])
def test_the_kernels_compile_and_fit_in_shared_memory(tmp_path, capability, shared_kib):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.backends.transformers.compile_kernels", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    shared_bytes = json.loads(subprocess.check_output(command, env=environment))
    assert len(shared_bytes) == 5
    assert max(shared_bytes.values()) <= shared_kib << 10


@pytest.mark.parametrize(
    "model_type",
    [
        "gemma3_text",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("granite_h", "phi3")),
    ],
)
async def test_graphs_pad_each_batch_to_its_bucket(load, tiny, kernel, model_type):
    settings = {"max_num_seqs": 3, "block_size": 4, "num_speculative_tokens": 0}
    engine = await load(tiny(model_type), cpu_kernels="off", **settings)
    replayed = []

    def capture(forward):
        return lambda: replayed.append(forward.args[0]) or forward()

    capture_graphs(engine, capture, 3)
    cases = [(random_prompt(28), 7), (random_prompt(3), 5), (random_prompt(6), 3)]
    replies = await asyncio.gather(*(ask(engine, *case) for case in cases))
    model = reference_model(tiny(model_type))
    assert [reply.token_ids for reply in replies] == [greedy(model, *case) for case in cases]
    assert set(replayed) == {1, 2, 4}


@pytest.mark.parametrize(("failing", "left"), [({1, 2, 4}, []), ({1, 4}, [2])])
async def test_a_failed_capture_costs_only_its_bucket(load, tiny, kernel, caplog, failing, left):
    def capture(forward):
        if forward.args[0] in failing:
            raise RuntimeError("called a synchronizing CUDA operation")
        return forward

    engine = await load(tiny(), cpu_kernels="off")
    assert capture_graphs(engine, capture, 4).graph_sizes == left
    assert "without CUDA graphs for batches of 1, " in caplog.text
    assert (await ask(engine, [1, 2], 3)).token_ids == greedy(reference_model(tiny()), [1, 2], 3)


@pytest.mark.parametrize("model_type", ["gemma3_text", "lfm2", "bloom"])
async def test_a_measured_step_sizes_the_cache(load, tiny, monkeypatch, model_type):
    """The step is real. What the GPU says of its memory is not."""
    plan = decoder.plan_on_device

    def plan_for_gpu(config, arguments, model, *rest):
        like = SimpleNamespace(config=model.config, device=torch.device("cuda"))
        return plan(config, arguments, like, *rest)

    monkeypatch.setattr(decoder, "plan_on_device", plan_for_gpu)
    readings = {"memory_allocated": 1000, "max_memory_allocated": 1 << 20}
    readings |= {"mem_get_info": (1 << 30, 2 << 30), "reset_peak_memory_stats": None}
    for name, value in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    engine = await load(tiny(model_type), cpu_kernels="off", max_model_len=100)
    assert engine.info.context_length == 100
    assert engine.info.memory["kv_cache"] < 300 * 512
