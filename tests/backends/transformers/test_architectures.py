"""Greedy output equals transformers' `generate` in float32, alone and in a batch."""

import asyncio

import pytest
import torch
import transformers

from enginebay.backends.transformers.hf.paged import fused_layer
from enginebay.backends.transformers.hf.paged.fused_layer import FusedLayer
from enginebay.backends.transformers.hf.stored.weight import StoredWeight
from enginebay.backends.transformers.native.models import FAMILIES
from enginebay.backends.transformers.runtimes import expected_path
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Feature, PoolRequest
from tests.backends.transformers.helpers import (
    ask,
    assert_drained,
    greedy,
    preempt_once,
    random_prompt,
    reference_logprobs,
    reference_model,
)
from tests.checkpoints import GRANITE, SMOLLM, fetch
from tests.tiny_models import ARCHITECTURES, build_text_model

NUM_FUSED = {family.lower(): 2 for family in fused_layer.FAMILIES} | {"granite_h": 1}
VARIANTS = {
    *("mixtral", "granitemoe", "glm4_moe", "lfm2_moe", "qwen3_5_moe_text"),
    *("laguna", "minimax_m2"),
    "qwen3_next",
    "nemotron_h",
    "falcon_h1",
    "glm4_moe_lite",
    "falcon_mamba",
    "rwkv",
    "jamba",
}
"""Their kinds of layer are in other families too."""
UNPAGED = {"bloom", "rwkv", "recurrent_gemma", "mamba", "falcon_mamba", "jamba"}
COMPILED = [name for name, own in ARCHITECTURES.items() if own.get("model_type", name) in FAMILIES]
ALL_ON_TORCH = {*NUM_FUSED, "gemma2", "gemma3_text", "phi", "phi3"}
"""The others have their linear layers on the kernels."""


def count_modules(engine, kind):
    return sum(isinstance(each, kind) for each in engine.stepper.runner.model.modules())


def has_stored_weights(engine):
    weights = engine.stepper.runner.model.parameters()
    return any(isinstance(each, StoredWeight) and each.product for each in weights)


async def check_greedy(engine, model, prompts, max_tokens):
    expected = [greedy(model, prompt, max_tokens) for prompt in prompts]
    assert (await ask(engine, prompts[0], max_tokens)).token_ids == expected[0]
    replies = await asyncio.gather(*(ask(engine, prompt, max_tokens) for prompt in prompts))
    assert [reply.token_ids for reply in replies] == expected
    assert_drained(engine)
    return expected


@pytest.mark.parametrize("model_type", COMPILED)
async def test_compiled_step(load, tiny, model_type):
    folder = tiny(model_type, torch.bfloat16)
    engine = await load(folder, max_num_batched_tokens=16)
    assert engine.info.runtime == "compiled"
    await check_model(engine, folder)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=[pytest.mark.long] * (name in VARIANTS)) for name in ARCHITECTURES],
)
async def test_torch_path(load, tiny, model_type, on_torch):
    # Stored in bfloat16, as real checkpoints are, so that its linear layers are compiled.
    folder = tiny(model_type, torch.bfloat16)
    kernels = "off" if model_type in ALL_ON_TORCH else "auto"
    engine = await load(folder, max_num_batched_tokens=16, block_size=4, cpu_kernels=kernels)
    spec = ModelSpec(model=folder, engine_args={"device": "cpu", "cpu_kernels": kernels})
    foreseen = expected_path(resolve(spec, "transformers"))
    assert foreseen.startswith("unpaged" if model_type in UNPAGED else "paged")
    assert (engine.info.runtime == "paged") == (model_type not in UNPAGED)
    assert count_modules(engine, FusedLayer) == NUM_FUSED.get(model_type, 0)
    assert has_stored_weights(engine) == (kernels == "auto")
    await check_model(engine, folder)


@pytest.mark.parametrize("kernels", ["auto", "off"])
async def test_sliding_layers_keep_only_their_window(load, tiny, kernels):
    """The budget holds 300 tokens in both layers, and far more if one of them slides."""
    folder, per_layer = tiny("gemma3_text"), 2 * 4 * (8 + (18 if kernels == "auto" else 8))
    sizes = {"kv_cache_memory_bytes": 300 * 2 * per_layer, "max_num_batched_tokens": 32}
    engine = await load(folder, cpu_kernels=kernels, **sizes)
    assert engine.info.context_length > 400
    await check_greedy(
        engine, reference_model(folder), [random_prompt(n) for n in (390, 60, 50)], 6
    )


async def check_model(engine, folder):
    model = reference_model(folder)
    # A model that keeps state in its layers runs one sequence at a time, so none is preempted.
    if is_shared := engine.stepper.scheduler.limits.max_num_seqs > 1:
        preempt_once(engine, after_tokens=9)
    prompts = [random_prompt(n) for n in (45, 1, 26)]
    answers = await check_greedy(engine, model, prompts, 12)
    assert bool(engine.stepper.scheduler.num_preemptions) == is_shared

    next_turn = prompts[0] + answers[0] + [5, 6]
    reply = await ask(engine, next_turn, 4)
    assert reply.token_ids == greedy(model, next_turn, 4)
    assert reply.prompt.num_cached_tokens >= 48 or engine.info.runtime == "unpaged"

    prompt = random_prompt(30)
    scored = (await ask(engine, prompt, 1, prompt_logprobs=0)).prompt.logprobs
    expected = reference_logprobs(model, prompt)[range(29), prompt[1:]]
    assert [each.logprob for each in scored] == pytest.approx(expected.tolist(), abs=1e-3)

    states = await engine.pool(PoolRequest(output=Feature.EMBED_TOKENS, token_ids=prompt))
    expected = (
        getattr(model, "model", model.base_model)(torch.tensor([prompt]))[0][0].detach().numpy()
    )
    assert states.to_numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
async def test_real_model(load, name):
    folder = fetch(name)
    engine = await load(folder, max_num_batched_tokens=16, num_speculative_tokens=4)
    assert engine.info.runtime == "compiled"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [
        "Rivers shape the land: they cut valleys, carry silt and, where they meet the sea, they",
        "def add(a, b):\n    return a + b\n\ndef sub(",
        "Oslo is",
    ]
    await check_greedy(engine, reference_model(folder), [*map(tokenizer.encode, texts)], 10)


@pytest.mark.parametrize(
    ("config", "num_fused"),
    [({"attention_bias": True, "mlp_bias": True}, 2), ({"hidden_act": "gelu"}, 0)],
)
async def test_a_layer_is_fused_only_if_it_computes_the_same(load, tmp_path, config, num_fused):
    model = reference_model(folder := build_text_model(tmp_path / "model", **config))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases begin as zeros, and norms as ones.
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.save_pretrained(folder)
    engine = await load(folder, cpu_kernels="off")
    assert count_modules(engine, FusedLayer) == num_fused
    await check_greedy(engine, model, [random_prompt(20), [5]], 12)


async def test_float32_weights_are_not_narrowed(load, tiny, on_torch):
    assert not has_stored_weights(await load(tiny("qwen3_moe")))


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_16_bits_stay_near_float32(load, tiny, dtype, kernels):
    engine = await load(tiny(), dtype=dtype, cpu_kernels=kernels)
    assert engine.info.dtype == dtype
    assert engine.info.memory["weights"] < 0.6 * reference_model(tiny()).get_memory_footprint()
    prompt = random_prompt(20)
    reply = await ask(engine, prompt, logprobs=0)
    expected = reference_logprobs(reference_model(tiny()), prompt + reply.token_ids)
    expected = expected[range(19, 31), reply.token_ids].tolist()
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=0.3)
