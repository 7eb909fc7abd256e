"""The CUDA path's logic, on a CPU: Triton's interpreter runs the kernel, and replay is a rerun."""

import asyncio

import pytest
import torch

from enginebay.backends.transformers.load.capacity import gpu_budget
from enginebay.backends.transformers.run.attention import ChunkReader, KVCache, LayerSpec
from enginebay.backends.transformers.schedule.sequence import Chunk, Sequence
from tests.backends.transformers.helpers import ask, greedy, random_prompt, reference_model

GIB = 1 << 30


@pytest.fixture
def kernel(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # torch has imported Triton by now, so its library functions must be declared again.
    for module in (triton.language, triton.language.standard):
        for name, value in list(vars(module).items()):
            if isinstance(value, triton.JITFunction):
                monkeypatch.setattr(module, name, triton.jit(value.fn))
    from enginebay.backends.transformers.kernels.cuda import triton_decode

    monkeypatch.setattr(triton_decode, "MAX_SHARES", 2)
    return triton_decode.TritonDecode.for_chunks


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "dtype"),
    [
        (6, 2, 24, None, torch.float32),
        (2, 2, 16, 9, torch.float32),
        (4, 1, 64, None, torch.float16),
    ],
)
def test_kernel_equals_torch(kernel, heads, kv_heads, dim, window, dtype):
    torch.manual_seed(0)
    cache = KVCache(
        [LayerSpec(heads, kv_heads, dim, 0.2, window, dtype)], 120, 4, torch.device("cpu")
    )
    (layer,) = cache.layers
    chunks = []
    for tensor in (layer.keys, layer.values):
        tensor.fill_(torch.nan)
    for blocks, length in zip(torch.randperm(120).split(40), (1, 150, 22), strict=True):
        chunks.append(Chunk(Sequence([], blocks=blocks.tolist()), length - 1, length, 1))
        slots = cache.slots(blocks.tolist(), 0, length)
        for tensor in (layer.keys, layer.values):
            tensor[:, :, slots] = torch.randn(1, kv_heads, length, dim, dtype=dtype)
    query = torch.randn(1, heads, 3, dim, dtype=dtype)
    expected = [ChunkReader(cache, c)(query[:, :, i : i + 1], layer) for i, c in enumerate(chunks)]
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    assert torch.allclose(
        kernel(cache, chunks)(query, layer), torch.cat(expected, 1), atol=tolerance
    )


async def test_graphs_pad_each_batch_to_its_bucket(load, tiny, kernel):
    engine = await load(
        tiny("gemma3_text"),
        max_num_seqs=3,
        block_size=4,
        cpu_kernels="off",
        num_speculative_tokens=0,
    )
    replayed = []

    def capture(forward):
        return lambda: replayed.append(forward.args[0]) or forward()

    engine.stepper.runner.capture_graphs(capture, 3, engine.info.context_length)
    cases = [(random_prompt(15), 10), (random_prompt(3), 8), (random_prompt(6), 6)]
    replies = await asyncio.gather(*(ask(engine, *case) for case in cases))
    model = reference_model(tiny("gemma3_text"))
    assert [reply.token_ids for reply in replies] == [greedy(model, *case) for case in cases]
    assert set(replayed) == {1, 2, 4}


async def test_a_failed_capture_falls_back_to_eager(load, tiny, kernel, caplog):
    def capture(_):
        raise RuntimeError("called a synchronizing CUDA operation")

    engine = await load(tiny(), cpu_kernels="off")
    engine.stepper.runner.capture_graphs(capture, 4, engine.info.context_length)
    assert "without CUDA graphs" in caplog.text
    assert (await ask(engine, [1, 2])).token_ids == greedy(reference_model(tiny()), [1, 2])


def test_gpu_budget():
    assert gpu_budget(free=64 * GIB, total=80 * GIB, used=16 * GIB, utilization=0.5) == 23 * GIB
    assert gpu_budget(free=9 * GIB, total=80 * GIB, used=16 * GIB, utilization=None) == 4 * GIB
    assert gpu_budget(free=64 * GIB, total=80 * GIB, used=16 * GIB, utilization=0.1) == 0
