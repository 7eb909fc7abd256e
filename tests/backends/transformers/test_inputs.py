"""Input embeddings, LoRA adapters, pooling and quantization."""

import asyncio

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from enginebay.backends.shared.tensors import from_torch
from enginebay.backends.transformers.native.library import Kernels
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
from tests.tiny_models import ARCHITECTURES, HIDDEN_SIZE, build_lora, build_text_model

QUANTIZED = {
    "int8": (8.5, 0.02),
    "int4": (4.5, 0.2),
    "bnb_8bit": (8.5, 0.03),
    "bnb_4bit": (4.5, 0.3),
}
"""The bits for each weight, and the mean error of a log-probability."""
OTHER_EXPERTS = ("qwen3_moe", "gpt_oss", "mixtral")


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
async def test_adapters_mix_in_one_batch(load, tiny, tmp_path, model_type, targets, on_torch):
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
    ("runtime", "model_type", "method"),
    [
        *(("compiled", name, f"int{bits}") for name in ("llama", "qwen3_moe") for bits in (8, 4)),
        *(("paged", "qwen3_moe", "int8"), ("paged", "granitemoe", "int4")),
        *(pytest.param("paged", name, "int4", marks=pytest.mark.long) for name in OTHER_EXPERTS),
        *(("paged", "llama", "bnb_8bit"), ("paged", "llama", "bnb_4bit")),
    ],
)
async def test_quantized_model_is_smaller_and_close(
    load, tmp_path, request, runtime, model_type, method
):
    if runtime == "paged":
        request.getfixturevalue("on_torch")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
    sizes |= (
        {"moe_intermediate_size": 256}
        if "moe_intermediate_size" in ARCHITECTURES[model_type]
        else {}
    )
    folder = build_text_model(tmp_path / "m", model_type, dtype=torch.bfloat16, **sizes)
    engine, model = await load(folder, quantization=method), reference_model(folder)
    assert engine.info.runtime == runtime
    (bits, tolerance), prompt = QUANTIZED[method], random_prompt(30)
    # The tables at both ends may stay wide, and the small weights are a few percent.
    num_in_tables = 2 * model.get_input_embeddings().weight.numel()
    allowed = 4 * num_in_tables + 1.05 * bits / 8 * (model.num_parameters() - num_in_tables)
    assert engine.info.memory["weights"] < allowed
    reply, _ = await asyncio.gather(ask(engine, prompt, logprobs=0), ask(engine, [1]))
    expected = reference_logprobs(model, prompt + reply.token_ids)[range(29, 41), reply.token_ids]
    errors = torch.tensor([each.logprob for each in reply.logprobs]) - expected
    assert 1e-4 < errors.abs().mean() < tolerance


@pytest.mark.parametrize("form", ["safetensors", "bin"])
async def test_torch_never_widens_the_weights_and_quantizes_once(
    load, tmp_path, on_torch, monkeypatch, form
):
    folder = build_text_model(tmp_path, "qwen3_moe", dtype=torch.bfloat16, tie_word_embeddings=True)
    if form == "bin":
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    engine, prompt = await load(folder, quantization="int8"), random_prompt(30)
    first = await ask(engine, prompt, logprobs=0)
    for name, weight in engine.stepper.runner.model.named_parameters():
        is_small = weight.ndim == 1 or name.endswith("mlp.gate.weight")
        assert is_small or weight.dense is None, name
    monkeypatch.setattr(Kernels, "quantize", lambda *_: pytest.fail("the cache was not used"))
    again = await ask(await load(folder, quantization="int8"), prompt, logprobs=0)
    assert again.logprobs == first.logprobs


async def test_what_cannot_be_quantized_is_named(load, tiny, caplog):
    await load(tiny("gpt2"), quantization="int4")
    assert "in float32, such as transformer." in caplog.text
