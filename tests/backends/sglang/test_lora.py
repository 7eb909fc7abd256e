import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from enginebay.backends.sglang.lora import fill_fused_groups
from enginebay.common.config.checkpoint import read_checkpoint
from tests import tiny_models


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("self_attn.q_proj", ["q_proj", "k_proj", "v_proj"]),
        ("self_attn.v_proj", ["q_proj", "k_proj", "v_proj"]),
        ("mlp.up_proj", ["gate_proj", "up_proj"]),
        ("mlp.down_proj", ["down_proj"]),
    ],
)
def test_a_group_is_completed_with_zeros_of_the_models_shapes(tmp_path, given, expected):
    model = AutoModelForCausalLM.from_pretrained(tiny_models.build_text_model(tmp_path, "qwen3"))
    path = f"model.layers.0.{given}"
    rows, columns = model.get_submodule(path).weight.shape
    factors = {path: (np.ones((2, columns)), np.ones((rows, 2)))}
    filled = fill_fused_groups(factors, read_checkpoint(tmp_path))
    assert {name.rpartition(".")[2] for name in filled} == set(expected)
    for name, (a, b) in filled.items():
        assert (b @ a).shape == model.get_submodule(name).weight.shape
        assert bool((b @ a).any()) == (name == path)
