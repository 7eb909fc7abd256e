"""`make check-gpu`: checks the embedded engine's torch path on a GPU, and prints its speed.

It needs no network and no test runner, since its models have random weights. Without a GPU it
takes the same steps on the CPU at a small size: Triton's interpreter runs the kernel, and a graph's
replay is a rerun. Arguments name the steps to take, if not all.
"""

# ruff: noqa: T201

import asyncio
import gc
import os
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

os.environ["USE_HUB_KERNELS"] = "NO"  # For the references, as for the engine.
# Triton reads this when torch imports it.
if not Path("/dev/nvidiactl").exists() and not Path("/dev/dxg").exists():
    os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import transformers as hf

from enginebay.backends.transformers.hf.paged.runner import AttentionKernel
from enginebay.common.engine import Media
from enginebay.common.engine.tensor import Tensor
from enginebay.common.errors import Overloaded
from tests.backends.transformers.helpers import (
    ask,
    capture_graphs,
    greedy,
    random_prompt,
    reference_logprobs,
    reference_model,
    running_engine,
    tokens_per_second,
)
from tests.tiny_encoder_decoders import ENCODER_DECODERS, build_encoder_decoder, generated
from tests.tiny_models import ARCHITECTURES, DECODER, EOS, build_text_model, build_tokenizer
from tests.tiny_vision_models import WRAPPERS, build_vision_model

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
CPU_MODELS = ("gpt_oss", "deepseek_v3", "granite_h", "gemma3_image", "t5")
LLAMA_8B = {
    **{"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    "max_position_embeddings": 8192,
}
H100_TARGETS = {1: 160, 64: 6000}
MAX_16_BIT_ERROR = 0.1
PROMPTS = [random_prompt(length) for length in (29, 1, 7)]

start = partial(running_engine, device=DEVICE, cpu_kernels="off", num_speculative_tokens=0)
start_exact = partial(start, dtype="float32", max_num_seqs=4, block_size=4)


async def check_text(engine, model, max_tokens=8):
    replies = await asyncio.gather(*(ask(engine, prompt, max_tokens) for prompt in PROMPTS))
    assert [each.token_ids for each in replies] == [greedy(model, p, max_tokens) for p in PROMPTS]


def describe(engine):
    has_graphs = getattr(engine.stepper.runner, "graph_sizes", None)
    return engine.info.runtime + (", with graphs" if has_graphs else "")


async def architecture(name, folder):
    build_text_model(folder, name)
    model = reference_model(folder)
    async with start_exact(folder, max_num_batched_tokens=16) as engine:
        await check_text(engine, model)
        exact = describe(engine)
    async with start_exact(folder, dtype="bfloat16") as engine:
        error = await logprob_error(engine, model)
        assert error < MAX_16_BIT_ERROR, error
        return f"{exact}; in bfloat16 {describe(engine)}, off by {error:.3f}"


async def logprob_error(engine, model):
    """The median, since coarse rounding can send a token to another expert."""
    replies = await asyncio.gather(*(ask(engine, prompt, 8, logprobs=0) for prompt in PROMPTS))
    errors = []
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        rows = reference_logprobs(model, prompt + reply.token_ids[:-1])[len(prompt) - 1 :]
        pairs = zip(rows, reply.logprobs, strict=True)
        errors += [abs(row[each.token_id].item() - each.logprob) for row, each in pairs]
    return np.median(errors)


async def wrapper(name, folder):
    build_vision_model(folder, name)
    model = reference_model(folder, hf.AutoModelForImageTextToText)
    processor = hf.AutoProcessor.from_pretrained(folder)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    text, image = f"See {processor.image_token}.", Media("image", Tensor.from_numpy(pixels), "a")
    inputs = processor(
        text=[text], images=[[pixels]], add_special_tokens=False, return_tensors="pt"
    )
    async with start_exact(folder, max_num_batched_tokens=16) as engine:
        asking = ask(engine, [1], 8, text=text, media=[image])
        reply, _ = await asyncio.gather(asking, check_text(engine, model))
        assert reply.token_ids == greedy(model, None, 8, **inputs.to(model.dtype))
        return describe(engine)


async def encoder_decoder(name, folder):
    model = reference_model(build_encoder_decoder(folder, name), hf.AutoModelForSeq2SeqLM)
    async with start_exact(folder) as engine:
        asked = (ask(engine, prompt, 8, stop_token_ids=(EOS,)) for prompt in PROMPTS)
        replies = [reply.token_ids for reply in await asyncio.gather(*asked)]
        assert replies == [generated(model, prompt, 8) for prompt in PROMPTS]
    for dtype in ("bfloat16", "float16") if HAS_GPU else ():
        async with start(folder, dtype=dtype) as engine:
            assert len((await ask(engine, PROMPTS[0], 8, seed=1, temperature=1.0)).token_ids) == 8


async def kernel_and_graphs(folder):
    from enginebay.backends.transformers.hf.cuda import attention
    from enginebay.backends.transformers.hf.cuda.layer import TritonLayer

    async with start_exact(build_text_model(folder)) as engine:
        runner = engine.stepper.runner
        if HAS_GPU:
            assert {type(layer) for layer in runner.model.model.layers} == {TritonLayer}
        else:
            attention.MAX_SHARES = 1
            runner.kernel = AttentionKernel(attention.TritonAttention.for_chunks, 64)
            runner = capture_graphs(engine, lambda forward: forward, 4)
        assert runner.kernel.reader == attention.TritonAttention.for_chunks
        assert runner.graph_sizes == [1, 2, 4]
        await check_text(engine, reference_model(folder), max_tokens=8 if HAS_GPU else 3)


async def preemption(folder):
    async with start_exact(build_text_model(folder), kv_cache_memory_bytes=64 * 256) as engine:
        await check_text(engine, reference_model(folder), max_tokens=24)
        assert engine.stepper.scheduler.num_preemptions > 0


async def running_out_of_memory(folder):
    """One request asks the allocator for a petabyte. It alone must fail."""

    def allocate(_, inputs):
        if inputs[0].shape[1] >= 100:
            torch.empty(1 << 50, dtype=torch.uint8, device=DEVICE)

    async with start_exact(build_text_model(folder)) as engine:
        engine.stepper.runner.model.get_input_embeddings().register_forward_pre_hook(allocate)
        requests = ask(engine, random_prompt(100)), check_text(engine, reference_model(folder))
        failure, others = await asyncio.gather(*requests, return_exceptions=True)
        assert (type(failure), others) == (Overloaded, None)


async def speed(folder):
    shape, dtype, num_tokens = (LLAMA_8B, "bfloat16", 128) if HAS_GPU else (DECODER, "float32", 8)
    if HAS_GPU and torch.cuda.mem_get_info()[1] < 22 << 30:
        shape = shape | {"num_hidden_layers": 4}
    with torch.device(DEVICE):
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**shape), dtype=dtype).eval()
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    own = {count: generate_speed(model, count, num_tokens) for count in H100_TARGETS}
    step_bytes = model.get_memory_footprint() - model.get_input_embeddings().weight.nbytes
    lines = [f"{model.num_parameters():,} parameters, in tokens/s"]
    del model
    gc.collect()
    steps_per_second = memory_bandwidth() / step_bytes
    async with start(folder, dtype=dtype) as engine:
        await tokens_per_second(engine, 2, 2)
        for count, target in H100_TARGETS.items():
            lines.append(
                f"  {count:2} at once: {await tokens_per_second(engine, count, num_tokens):,.0f}; "
                f"generate() {own[count]:,.0f}; the memory's limit {count * steps_per_second:,.0f}"
                + (f"; the target for 8B on an H100 {target:,}" if HAS_GPU else "")
            )
    return "\n".join(lines)


def generate_speed(model, num_streams, num_tokens):
    ids = torch.tensor([random_prompt(16, seed) for seed in range(num_streams)], device=DEVICE)
    run = partial(model.generate, ids, attention_mask=torch.ones_like(ids), eos_token_id=None)
    run(max_new_tokens=2)
    started = time.perf_counter()
    run(max_new_tokens=num_tokens).tolist()
    return num_streams * num_tokens / (time.perf_counter() - started)


def memory_bandwidth():
    """Bytes that the device reads in a second."""
    data = torch.ones(1 << (28 if HAS_GPU else 24), device=DEVICE)
    data.sum().item()
    started = time.perf_counter()
    torch.stack([data.sum() for _ in range(20)]).tolist()
    return 20 * data.nbytes / (time.perf_counter() - started)


async def main(names):
    # The references run on the CPU, in full float32.
    torch.backends.cudnn.allow_tf32 = False
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print(torch.cuda.get_device_name() if HAS_GPU else "No GPU: the same steps on the CPU")
    models = {name: partial(architecture, name) for name in ARCHITECTURES}
    models |= {f"{name}_image": partial(wrapper, name) for name in WRAPPERS}
    models |= {name: partial(encoder_decoder, name) for name in ENCODER_DECODERS}
    others = (kernel_and_graphs, preemption, running_out_of_memory, speed)
    steps = models | {step.__name__: step for step in others}
    names = names or [name for name in steps if HAS_GPU or name not in models or name in CPU_MODELS]
    failed = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"{name}: {await steps[name](folder) or 'passed'}", flush=True)
            except Exception:  # One run on a borrowed GPU should show every fault.
                failed.append(name)
                print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:])))
