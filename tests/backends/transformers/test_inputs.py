"""Input embeddings, LoRA adapters, pooling and quantization."""

import asyncio

import pytest
import torch
from peft import PeftModel

from enginebay.backends.shared.tensors import from_torch
from enginebay.common.config.schema import LoraAdapter
from enginebay.common.engine import Feature, PoolRequest
from enginebay.common.errors import InvalidRequest, LoadError, Unsupported
from tests.backends.transformers.helpers import (
    ask,
    greedy,
    random_prompt,
    reference_logprobs,
    reference_model,
)
from tests.tiny_models import HIDDEN_SIZE, build_lora, build_text_model


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "granite", "gpt2", "mamba"])
async def test_input_embeddings_answer_as_their_tokens_do(load, tiny, model_type):
    engine = await load(tiny(model_type), max_num_batched_tokens=16)
    model = reference_model(tiny(model_type))
    prompts = [random_prompt(40), random_prompt(40)[:20] + random_prompt(20)]
    embedded = [from_torch(model.get_input_embeddings()(torch.tensor(p))) for p in prompts]
    replies = await asyncio.gather(
        *(ask(engine, embeddings=each) for each in embedded), ask(engine, [0] * 40)
    )
    expected = [greedy(model, prompt) for prompt in [*prompts, [0] * 40]]
    assert [reply.token_ids for reply in replies] == expected
    if model_type == "llama":
        assert [reply.prompt.num_cached_tokens for reply in replies] in ([0, 16, 0], [16, 0, 0])


@pytest.mark.parametrize(
    "rows", [torch.ones(3, 5), torch.ones(HIDDEN_SIZE), torch.full((2, HIDDEN_SIZE), torch.nan)]
)
async def test_bad_input_embeddings_are_refused(load, tiny, rows):
    with pytest.raises(InvalidRequest, match="input embeddings must"):
        await ask(await load(tiny()), embeddings=from_torch(rows))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("llama", ("q_proj", "v_proj", "down_proj")),
        ("llama", ("o_proj", "lm_head")),
        ("gpt2", ("c_attn",)),
        ("gemma2", ("k_proj",)),
        pytest.param("deepseek_v3", ("kv_b_proj",), marks=pytest.mark.long),
        pytest.param("lfm2", ("in_proj", "q_proj"), marks=pytest.mark.long),
    ],
)
async def test_adapters_mix_in_one_batch(load, tiny, tmp_path, model_type, targets):
    base, prompt = tiny(model_type, torch.bfloat16), random_prompt(40)
    adapters = tuple(
        LoraAdapter(name, build_lora(tmp_path / name, base, seed=seed, targets=targets))
        for seed, name in enumerate("ab")
    )
    expected = {None: greedy(reference_model(base), prompt)}
    for adapter in adapters:
        model = PeftModel.from_pretrained(reference_model(base), adapter.path)
        expected[adapter.name] = greedy(model, prompt)
    assert len(set(map(tuple, expected.values()))) == 3

    engine, names = await load(base, adapters), ["a", None, "b", "a", None]
    replies = await asyncio.gather(*(ask(engine, prompt, adapter=name) for name in names))
    assert [reply.token_ids for reply in replies] == [expected[name] for name in names]
    with pytest.raises(InvalidRequest, match="no adapter named 'c'"):
        await ask(engine, prompt, adapter="c")


async def test_another_models_adapter_fails_the_load(load, tiny, tmp_path):
    adapter = LoraAdapter("a", build_lora(tmp_path / "a", tiny("qwen3")))
    with pytest.raises(LoadError, match="use the base model"):
        await load(tiny(), (adapter,))


@pytest.mark.parametrize("mode", [None, "last", "cls"])
async def test_pooling_beside_generation(load, tiny, mode):
    engine = await load(tiny(), max_num_batched_tokens=16, **({"pooling": mode} if mode else {}))
    model, prompt = reference_model(tiny()), random_prompt(40)
    reply, vector = await asyncio.gather(
        ask(engine, prompt), engine.pool(PoolRequest(output=Feature.EMBED, token_ids=prompt))
    )
    states = model.model(torch.tensor([prompt]))[0][0].detach().numpy()
    expected = {None: states.mean(0), "last": states[-1], "cls": states[0]}[mode]
    assert vector.to_numpy() == pytest.approx(expected, abs=1e-4)
    assert reply.token_ids == greedy(model, prompt)
    with pytest.raises(Unsupported, match="reranking"):
        await engine.pool(PoolRequest(output=Feature.RERANK, token_ids=prompt))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "method", "tolerance"),
    [
        *(("llama", "int8", 0.01), ("llama", "int4", 0.2)),
        *(("qwen3_moe", "int8", 0.01), ("qwen3_moe", "int4", 0.2)),
        *(("llama", "bnb_8bit", 0.03), ("llama", "bnb_4bit", 0.3)),
    ],
)
async def test_quantized_model_is_smaller_and_close(load, tmp_path, model_type, method, tolerance):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
    folder, prompt = build_text_model(tmp_path / "m", model_type, **sizes), random_prompt(30)
    engine, model = await load(folder, quantization=method), reference_model(folder)
    assert engine.info.memory["weights"] < model.get_memory_footprint() * 0.7
    reply, _ = await asyncio.gather(ask(engine, prompt, logprobs=0), ask(engine, [1]))
    expected = reference_logprobs(model, prompt + reply.token_ids)[range(29, 41), reply.token_ids]
    errors = torch.tensor([each.logprob for each in reply.logprobs]) - expected
    assert 1e-4 < errors.abs().mean() < tolerance
