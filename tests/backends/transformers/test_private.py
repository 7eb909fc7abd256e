"""The private names of transformers still exist, and mean what the engine takes them to mean."""

import pytest
import torch
import transformers

from enginebay.backends.transformers.hf import private


@pytest.fixture(scope="module")
def model():
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def test_an_auto_class_says_which_configs_it_loads(model):
    assert private.has_model_for(transformers.AutoModelForCausalLM, model.config)
    assert not private.has_model_for(transformers.AutoModelForCausalLM, transformers.ViTConfig())


def test_setting_the_attention_leaves_sub_configs_alone():
    config = transformers.LlavaConfig(attn_implementation="eager")
    private.set_attention(config, "sdpa")
    assert private.get_attention(config) == "sdpa"
    assert private.get_attention(config.vision_config) == "eager"


def test_the_cache_is_ours_to_make_and_comes_back_under_a_known_name(model):
    assert private.takes_dynamic_cache(model)
    output = model(torch.tensor([[1, 2]]), use_cache=True)
    assert [name for name in private.CACHE_NAMES if name in output] == ["cache"]


def test_positions_and_mask_follow_the_tokens(model):
    ids = torch.tensor([[5, 6, 7]])
    kwargs = {"attention_mask": torch.ones_like(ids)}
    kwargs["position_ids"] = private.prompt_position_ids(model, ids, kwargs)
    advanced = private.advance_kwargs(model, kwargs, 2)
    assert advanced["position_ids"].tolist() == [[0, 1, 2, 3, 4]]
    assert advanced["attention_mask"].tolist() == [[1] * 5]
