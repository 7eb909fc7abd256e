"""A staged adapter, loaded by PEFT, computes what PEFT computes from the originals."""

import json
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from enginebay.backends.shared.staged_lora import stage_loras
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ALL_ADAPTERS, LoraAdapter, ModelSpec
from enginebay.common.errors import LoadError
from tests.tiny_models import build_text_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(alpha_pattern|missing adapter) keys")

WEIGHTS_FILE = "adapter_model.safetensors"
PROMPT = torch.arange(10, 30)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return build_text_model(tmp_path_factory.mktemp("base"))


def train(folder, base, safe_serialization=True, **fields):
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]}
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(len(folder.name))
    model = get_peft_model(model, LoraConfig(**defaults | {"init_lora_weights": False} | fields))
    model.save_pretrained(folder, safe_serialization, save_embedding_layers=False)
    return LoraAdapter(folder.name, str(folder))


def stage(base, scratch, *adapters):
    config = resolve(ModelSpec(model=base, adapters=adapters), "transformers")
    return stage_loras(replace(config, scratch_dir=str(scratch)))


def logits(base, *adapters):
    model = AutoModelForCausalLM.from_pretrained(base)
    if adapters:
        model = PeftModel.from_pretrained(model, adapters[0].path, adapters[0].name)
        for adapter in adapters[1:]:
            model.load_adapter(adapter.path, adapter.name)
        model.base_model.set_adapter([adapter.name for adapter in adapters])
    for layer in model.modules():
        for adapter in adapters if hasattr(type(layer), "set_scale") else ():
            layer.set_scale(adapter.name, adapter.scale)
    return model(PROMPT).logits.detach()


def assert_same(base, staged, *originals):
    expected = logits(base, *originals)
    assert (expected - logits(base)).abs().max() > 0.1
    found = logits(base, LoraAdapter("staged", staged.path))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("scale", "fields"),
    [
        (1.0, {}),
        (-0.5, {}),
        (0.3, {"use_rslora": True}),
        (1.0, {"alpha_pattern": {"q_proj": 20, "proj": 99, r"^model\.layers\.1\..*down_proj": 1}}),
        (2.0, {"rank_pattern": {"down_proj": 2}, "use_rslora": True}),
        (1.0, {"layers_to_transform": [1]}),
        (1.0, {"target_modules": "all-linear", "safe_serialization": False}),
    ],
    ids=["plain", "scaled", "rslora", "alphas", "ranks", "one layer", "pickled"],
)
def test_one_adapter(base, tmp_path, scale, fields):
    adapter = replace(train(tmp_path / "style", base, **fields), scale=scale)
    staged = stage(base, tmp_path, adapter)
    assert list(staged) == ["style"]
    assert_same(base, staged["style"], adapter)


def test_several_adapters_apply_alone_and_summed(base, tmp_path):
    first = replace(train(tmp_path / "first", base), scale=0.5)
    second = train(tmp_path / "second", base, r=3, target_modules=["q_proj", "v_proj"])
    staged = stage(base, tmp_path, first, second)
    assert_same(base, staged["second"], second)
    assert_same(base, staged[ALL_ADAPTERS], first, second)
    assert staged[ALL_ADAPTERS].rank == 7
    assert staged[ALL_ADAPTERS].target_modules == ("down_proj", "q_proj", "v_proj")


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"init_lora_weights": "pissa"},
        {"bias": "all"},
        {"layer_replication": [(0, 2), (1, 2)]},
        {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_is_not_plain_lora_is_refused(base, tmp_path, fields):
    with pytest.raises(LoadError, match=r"'odd'.*merge_and_unload"):
        stage(base, tmp_path, train(tmp_path / "odd", base, **fields))


def test_a_saved_head_must_be_the_models_own(base, tmp_path):
    adapter = train(tmp_path / "odd", base, target_modules=["lm_head"])
    weights = Path(adapter.path, WEIGHTS_FILE)
    head = load_file(Path(base, "model.safetensors"))["lm_head.weight"]
    key = "base_model.model.lm_head.base_layer.weight"
    save_file(load_file(weights) | {key: head.bfloat16()}, weights)
    assert stage(base, tmp_path, adapter)["odd"].target_modules == ("lm_head",)
    save_file(load_file(weights) | {key: head * 1.1}, weights)
    with pytest.raises(LoadError, match="replaces the model's own weights"):
        stage(base, tmp_path, adapter)


def drop_one_matrix(weights):
    save_file(dict(list(load_file(weights).items())[1:]), weights)


def write_other_method(weights):
    weights.with_name("adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (Path.unlink, "cannot be read"),
        (lambda weights: weights.write_bytes(b"damaged"), "cannot be read"),
        (lambda weights: save_file({}, weights), "no weights"),
        (drop_one_matrix, "incomplete"),
        (write_other_method, "not a LoRA adapter"),
    ],
)
def test_a_damaged_adapter_is_refused(base, tmp_path, damage, words):
    adapter = train(tmp_path / "style", base)
    damage(Path(adapter.path, WEIGHTS_FILE))
    with pytest.raises(LoadError, match=words):
        stage(base, tmp_path, adapter)


def test_adapters_of_different_models_and_odd_scales_are_refused(base, tmp_path):
    ours = train(tmp_path / "ours", base)
    theirs = train(tmp_path / "theirs", build_text_model(tmp_path / "wide", intermediate_size=96))
    with pytest.raises(LoadError, match="one base model"):
        stage(base, tmp_path, ours, theirs)
    with pytest.raises(LoadError, match="not finite"):
        stage(base, tmp_path, replace(ours, scale=float("nan")))
