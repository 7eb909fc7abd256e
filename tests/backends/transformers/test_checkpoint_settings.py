"""A file or key that changes transformers' answer changes ours, on every path."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from enginebay.backends.transformers.hf.model import pick_dtype
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import LoraAdapter, ModelSpec
from enginebay.common.errors import LoadError
from tests.backends.transformers.helpers import (
    ask,
    greedy,
    preempt_once,
    random_prompt,
    reference_model,
)
from tests.tiny_models import EOS, build_lora, build_text_model, edit_json
from tests.tiny_vision_models import build_vision_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = random_prompt(40)
both_runtimes = pytest.mark.parametrize("kernels", ["auto", "off"])
RULE_PROMPT = [*range(0, 248, 4), 187, 197]
RULES = {
    "suppress_tokens": lambda plain: [*plain[:4], 10**6],
    "begin_suppress_tokens": lambda plain: plain[:1],
    "bad_words_ids": lambda plain: [[EOS], [RULE_PROMPT[-1], plain[0]], plain[1:3]],
    "sequence_bias": lambda plain: [[[plain[1], 7], 50.0], [[plain[-1]], -50.0]],
    "no_repeat_ngram_size": lambda plain: 1,
    "encoder_no_repeat_ngram_size": lambda plain: 1,
    "encoder_repetition_penalty": lambda plain: 1.5,
    "min_length": lambda plain: len(RULE_PROMPT) + plain.index(plain[2]) + 1,
    "min_new_tokens": lambda plain: plain.index(plain[2]) + 1,
    "exponential_decay_length_penalty": lambda plain: [3, 1.6],
    "forced_bos_token_id": lambda plain: 7,
    "forced_eos_token_id": lambda plain: EOS,
}
"""For each rule, a value that changes the output `plain`."""


def generated(folder, prompt):
    model = reference_model(folder)
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=24)
    return output[0, len(prompt) :].tolist()


def with_rule(folder, rule):
    """Add the rule to the checkpoint. Returns a prompt, the end tokens and the right output."""
    prompt = RULE_PROMPT[:1] if rule == "forced_bos_token_id" else RULE_PROMPT
    path, plain = folder / "generation_config.json", generated(folder, prompt)
    ends = (EOS, plain[2]) if rule.startswith("min") else (EOS,)
    edit_json(path, eos_token_id=ends)
    without = generated(folder, prompt)
    edit_json(path, **{rule: RULES[rule](plain)})
    expected = generated(folder, prompt)
    assert expected != without
    return prompt, ends, expected


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny(), tmp_path / "model"))


@pytest.mark.parametrize("rule", RULES)
async def test_generation_config_applies_as_in_generate(load, copy, rule):
    prompt, ends, expected = with_rule(copy, rule)
    engine = await load(str(copy), cpu_kernels="auto" if rule == "suppress_tokens" else "off")
    reply = await ask(engine, prompt, 24, stop_token_ids=ends)
    assert reply.token_ids == expected


async def test_without_generation_config_the_rules_come_from_config_json(load, copy):
    (copy / "generation_config.json").unlink()
    plain = generated(copy, PROMPT)
    edit_json(copy / "config.json", suppress_tokens=plain[:2])
    reply = await ask(await load(str(copy), cpu_kernels="off"), PROMPT, 24, stop_token_ids=(EOS,))
    assert reply.token_ids == generated(copy, PROMPT) != plain


async def test_a_grammar_keeps_the_bans_that_leave_it_a_choice(load, copy):
    tokenizer = hf.AutoTokenizer.from_pretrained(copy)
    rules = {"suppress_tokens": tokenizer.encode("abx"), "no_repeat_ngram_size": 1}
    edit_json(copy / "generation_config.json", **rules)
    engine = await load(str(copy), cpu_kernels="off")
    reply = await ask(engine, PROMPT, grammar="start: /x[abc]{4}/")
    assert tokenizer.decode(reply.token_ids) == "xcccc"


@both_runtimes
@pytest.mark.parametrize("name", ["tuned/weights.safetensors", "tuned.safetensors.index.json"])
async def test_transformers_weights_names_the_files(load, copy, name, kernels):
    plain = greedy(reference_model(copy), PROMPT)
    tensors = load_file(copy / "model.safetensors")
    tensors["lm_head.weight"] *= -1
    shard = name.removesuffix(".index.json")
    (copy / "tuned").mkdir()
    save_file(tensors, copy / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    (copy / "tuned.safetensors.index.json").write_text(json.dumps(index))
    edit_json(copy / "config.json", transformers_weights=name)
    reply = await ask(await load(str(copy), cpu_kernels=kernels), PROMPT)
    assert reply.token_ids == greedy(reference_model(copy), PROMPT) != plain


@both_runtimes
@pytest.mark.parametrize(
    "model_type",
    ["llama", *(pytest.param(name, marks=pytest.mark.long) for name in ("granite", "gemma"))],
)
async def test_a_stray_sliding_window_is_dropped(load, tmp_path, model_type, kernels):
    folder = build_text_model(tmp_path, model_type, initializer_range=0.6)
    expected = greedy(reference_model(folder), PROMPT)
    edit_json(tmp_path / "config.json", sliding_window=8)
    assert greedy(reference_model(folder), PROMPT, use_cache=False) == expected
    assert greedy(reference_model(folder), PROMPT) != expected
    assert (await ask(await load(folder, cpu_kernels=kernels), PROMPT)).token_ids == expected


@pytest.mark.parametrize("is_in_file", [True, False])
async def test_dynamic_rope_follows_each_sequences_own_length(load, tmp_path, is_in_file):
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    sizes = {"max_position_embeddings": 32}
    folder = build_text_model(tmp_path / "dynamic", rope_parameters=dict(scaling), **sizes)
    plain = build_text_model(tmp_path / "plain", **sizes)
    prompts = [random_prompt(length) for length in (90, 50, 26, 5)]
    # A new model for each, since transformers keeps the frequencies of the longest so far.
    expected = [greedy(reference_model(folder), prompt) for prompt in prompts]
    assert expected[1] != greedy(reference_model(plain), prompts[1])
    settings = {"max_model_len": 128} if is_in_file else {"rope_scaling": scaling}
    engine = await load(folder if is_in_file else plain, max_num_batched_tokens=16, **settings)
    preempt_once(engine, after_tokens=8)
    replies = await asyncio.gather(*(ask(engine, prompt) for prompt in prompts))
    assert [reply.token_ids for reply in replies] == expected


@both_runtimes
async def test_yarn_in_config_json_extends_the_window(load, copy, kernels):
    edit_json(copy / "config.json", rope_scaling={"type": "yarn", "factor": 4.0})
    engine, prompt = await load(str(copy), max_model_len=2048, cpu_kernels=kernels), PROMPT * 14
    assert engine.info.context_length == 2048
    assert (await ask(engine, prompt)).token_ids == greedy(reference_model(copy), prompt)


@both_runtimes
async def test_values_beyond_float16_are_kept(load, tmp_path, kernels):
    folder = build_text_model(tmp_path, dtype=torch.bfloat16)
    tensors = load_file(tmp_path / "model.safetensors")
    expected = greedy(reference_model(folder), PROMPT)
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 2**20
    tensors["model.layers.0.self_attn.o_proj.weight"] /= 2**20
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    reply = await ask(await load(folder, dtype=None, cpu_kernels=kernels), PROMPT)
    assert reply.token_ids == expected


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [("llama", torch.float16), *((name, torch.float32) for name in ("gemma2", "gemma3", "glm4"))],
)
def test_a_gpu_without_bfloat16(tmp_path, monkeypatch, model_type, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    hf.AutoConfig.for_model(model_type, dtype="bfloat16").save_pretrained(tmp_path)
    config = resolve(ModelSpec(model=str(tmp_path)), "transformers")
    assert pick_dtype(config, torch.device("cuda")) == expected


async def test_no_kernels_are_taken_from_the_hub(load, tiny, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(hf.modeling_utils, "kernelize", lambda *_, **__: pytest.fail("kernelized"))
    await load(tiny(), cpu_kernels="off")
    with pytest.raises(ValueError, match="Hub kernels are disabled"):
        hf.integrations.hub_kernels._ensure_kernels_enabled()


def peft_text(base, adapter):
    expected = greedy(PeftModel.from_pretrained(reference_model(base), adapter), PROMPT)
    assert expected != greedy(reference_model(base), PROMPT)
    return expected


def train(folder, base, **fields):
    """Saved as PEFT does by default, with every trainable weight moved."""
    torch.manual_seed(0)
    config = LoraConfig(r=4, **{"target_modules": ["q_proj", "v_proj"]} | fields)
    model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in model.parameters():
        parameter.data += 0.2 * parameter.requires_grad * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


@both_runtimes
@pytest.mark.parametrize("place", ["beside the weights", "alone"])
async def test_an_adapter_in_the_models_folder_applies(load, tiny, copy, place, kernels):
    if place == "alone":
        shutil.rmtree(copy)
    build_lora(copy, tiny())
    engine = await load(str(copy), cpu_kernels=kernels)
    assert (await ask(engine, PROMPT, adapter="checkpoint")).token_ids == peft_text(tiny(), copy)


def test_an_adapter_whose_base_is_gone_says_so(tiny, tmp_path):
    build_lora(tmp_path, tiny())
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/trainer/base")
    with pytest.raises(LoadError, match=r"/trainer/base.*base_model_name_or_path"):
        resolve(ModelSpec(model=str(tmp_path)), "transformers")


@both_runtimes
@pytest.mark.parametrize("is_tied", [False, True])
async def test_an_adapter_on_the_head(load, tmp_path, is_tied, kernels):
    base = build_text_model(tmp_path / "base", tie_word_embeddings=is_tied, dtype=torch.bfloat16)
    path = train(tmp_path / "a", base, target_modules=["q_proj", "v_proj", "lm_head"])
    engine = await load(base, (LoraAdapter("a", path),), cpu_kernels=kernels)
    assert (await ask(engine, PROMPT, adapter="a")).token_ids == peft_text(base, path)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_5", "llama4", "gemma3"])
async def test_an_adapter_trained_on_the_language_model_alone(load, tmp_path, name):
    base = build_vision_model(tmp_path / "base", name)
    path = train(tmp_path / "a", base, target_modules=["q_proj", "v_proj", "down_proj"])
    engine = await load(base, (LoraAdapter("a", path),))
    assert (await ask(engine, PROMPT, adapter="a")).token_ids == peft_text(base, path)


@pytest.mark.long
@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "up_proj"]},
        {"trainable_token_indices": PROMPT[-4:]},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_what_is_not_plain_lora_runs_on_pefts_own_layers(load, tiny, tmp_path, fields):
    paths = {"odd": train(tmp_path / "odd", tiny(), **fields), "a": build_lora(tmp_path, tiny())}
    expected = {name: peft_text(tiny(), path) for name, path in paths.items()}
    expected[None] = greedy(reference_model(tiny()), PROMPT)
    engine = await load(tiny(), tuple(map(LoraAdapter, paths, paths.values())))
    replies = await asyncio.gather(*(ask(engine, PROMPT, adapter=name) for name in expected))
    assert [reply.token_ids for reply in replies] == list(expected.values())


async def test_pefts_layers_refuse_another_models_adapter(load, tiny, tmp_path):
    deeper = build_text_model(tmp_path / "base", num_hidden_layers=3)
    with pytest.raises(LoadError, match="use the base model"):
        await load(tiny(), (LoraAdapter("a", train(tmp_path / "a", deeper, use_dora=True)),))
