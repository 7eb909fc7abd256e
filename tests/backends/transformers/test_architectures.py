"""Greedy output equals transformers' `generate` in float32, alone and in a batch."""

import asyncio

import pytest
import torch
import transformers

from enginebay.backends.transformers.load.dense import FAMILIES, DenseLayer
from enginebay.backends.transformers.load.layers import PackedLinear
from enginebay.backends.transformers.run.paged import PagedRunner
from enginebay.common.engine import Feature, PoolRequest
from enginebay.common.errors import LoadError
from tests.backends.transformers.helpers import (
    ask,
    assert_drained,
    greedy,
    random_prompt,
    reference_logprobs,
    reference_model,
)
from tests.checkpoints import GRANITE, SMOLLM, fetch
from tests.tiny_models import ARCHITECTURES, build_text_model

DENSE = {family.lower() for family in FAMILIES}
PAGED = DENSE | {"gemma3_text", "qwen3_moe", "gpt2"}


def count_dense_layers(engine):
    return sum(isinstance(each, DenseLayer) for each in engine.stepper.runner.model.modules())


async def check_greedy(engine, model, prompts, max_tokens):
    expected = [greedy(model, prompt, max_tokens) for prompt in prompts]
    assert (await ask(engine, prompts[0], max_tokens)).token_ids == expected[0]
    replies = await asyncio.gather(*(ask(engine, prompt, max_tokens) for prompt in prompts))
    assert [reply.token_ids for reply in replies] == expected
    assert_drained(engine)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
async def test_tiny_model(load, tiny, model_type):
    # Stored in bfloat16, as real checkpoints are, so that its weights get packed.
    folder = tiny(model_type, torch.bfloat16)
    engine = await load(folder, max_num_batched_tokens=16, block_size=4)
    assert isinstance(engine.stepper.runner, PagedRunner) == (model_type in PAGED)
    assert count_dense_layers(engine) == (2 if model_type in DENSE else 0)
    assert isinstance(engine.stepper.runner.model.get_output_embeddings(), PackedLinear)
    model = reference_model(folder)
    await check_greedy(engine, model, [random_prompt(n) for n in (45, 1, 7, 26)], 16)

    prompt = random_prompt(30)
    scored = (await ask(engine, prompt, 1, prompt_logprobs=0)).prompt.logprobs
    expected = reference_logprobs(model, prompt)[range(29), prompt[1:]]
    assert [each.logprob for each in scored] == pytest.approx(expected.tolist(), abs=1e-3)

    states = await engine.pool(PoolRequest(output=Feature.EMBED_TOKENS, token_ids=prompt))
    expected = model.base_model(torch.tensor([prompt]))[0][0].detach().numpy()
    assert states.to_numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
async def test_real_model(load, name):
    folder = fetch(name)
    engine = await load(folder, max_num_batched_tokens=16, num_speculative_tokens=4)
    assert isinstance(engine.stepper.runner, PagedRunner)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [
        "Rivers shape the land: they cut valleys, carry silt and, where they meet the sea, they",
        "def add(a, b):\n    return a + b\n\ndef sub(",
        "Oslo is",
    ]
    await check_greedy(engine, reference_model(folder), [*map(tokenizer.encode, texts)], 10)


@pytest.mark.parametrize(
    ("config", "num_dense"),
    [({"attention_bias": True, "mlp_bias": True}, 2), ({"hidden_act": "gelu"}, 0)],
)
async def test_a_layer_is_shortened_only_if_it_computes_the_same(load, tmp_path, config, num_dense):
    model = reference_model(folder := build_text_model(tmp_path / "model", **config))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases begin as zeros, and norms as ones.
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.save_pretrained(folder)
    engine = await load(folder)
    assert count_dense_layers(engine) == num_dense
    await check_greedy(engine, model, [random_prompt(20), [5]], 12)


async def test_longrope_is_batched_below_its_switch(load, tiny):
    engine = await load(tiny("phi3"), max_model_len=32)
    assert isinstance(engine.stepper.runner, PagedRunner)
    await check_greedy(engine, reference_model(tiny("phi3")), [random_prompt(20), [5]], 12)


async def test_float32_weights_are_not_narrowed(load, tiny):
    engine = await load(tiny())
    assert not any(isinstance(m, PackedLinear) for m in engine.stepper.runner.model.modules())


async def test_bfloat16_stays_near_float32(load, tiny):
    engine = await load(tiny(), dtype="bfloat16")
    assert (engine.info.dtype, count_dense_layers(engine)) == ("bfloat16", 2)
    prompt = random_prompt(20)
    reply = await ask(engine, prompt, logprobs=0)
    expected = reference_logprobs(reference_model(tiny()), prompt + reply.token_ids)
    expected = expected[range(19, 31), reply.token_ids].tolist()
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=0.3)


async def test_encoder_decoder_is_refused(load, tmp_path):
    transformers.T5Config(architectures=["T5ForConditionalGeneration"]).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="encoder-decoder"):
        await load(str(tmp_path))
