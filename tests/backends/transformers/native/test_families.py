"""Each family gives transformers' logits, on random weights of odd sizes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from enginebay.backends.transformers.native.library import Kernels, supported_variants
from enginebay.backends.transformers.native.models import FAMILIES, read_description
from enginebay.backends.transformers.native.ops import Graph
from enginebay.backends.transformers.verify import verify
from enginebay.backends.transformers.weights.module import Module
from enginebay.backends.transformers.weights.safetensors import map_tensors, safetensors_files
from enginebay.backends.transformers.weights.store import Store
from enginebay.backends.transformers.weights.tensor import Format
from tests.backends.transformers.helpers import random_prompt, reference_model
from tests.backends.transformers.native.support import relative_error, run_invariantly
from tests.tiny_models import ARCHITECTURES, EXPERTS, build_text_model

ODD = {"hidden_size": 72, "intermediate_size": 43, "vocab_size": 291, "initializer_range": 0.15}
ODD_EXPERTS = {"moe_intermediate_size": 19, "num_experts_per_tok": 3}
GROUPED = ODD_EXPERTS | {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 24, "mamba_n_groups": 2, "mamba_d_state": 5}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
OWN_SIZES = {
    "phi": {"num_attention_heads": 6},
    "phi3": {"rope_parameters": None},
    "granitemoehybrid": {"shared_intermediate_size": 43},
    "gemma4_text": {"vocab_size_per_layer_input": 291, "hidden_size_per_layer_input": 5},
    "glm4_moe": GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": GROUPED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 5},
    "qwen3_moe": ODD_EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "laguna": {"gating": "per-element", "moe_router_logit_softcapping": 2.0},
    "qwen3_next": {"linear_value_head_dim": 5, "linear_key_head_dim": 7},
    "lfm2": {"block_auto_adjust_ff_dim": False, "conv_bias": True},
}
CASES = {name: (name, OWN_SIZES.get(name, {})) for name in FAMILIES if name in ARCHITECTURES} | {
    "granite_h": ("granite_h", MAMBA),
    "granite_h with experts": (
        "granite_h",
        MAMBA | {"num_local_experts": 5, "position_embedding_type": "rope"},
    ),
    "nemotron_h with experts": (
        "nemotron_h",
        GROUPED
        | {
            "layers_block_type": ["moe", "linear_attention", "moe"],
            "moe_shared_expert_intermediate_size": 21,
        },
    ),
    "nemotron_h with latent experts": (
        "nemotron_h",
        EXPERTS
        | {
            "layers_block_type": ["full_attention", "moe", "mlp"],
            "moe_shared_expert_intermediate_size": 21,
            "moe_latent_size": 13,
        },
    ),
    "gemma4_text with experts": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "final_logit_softcapping": 3.0,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 19,
        }
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}
PROMPTS = [random_prompt(length) for length in (1, 23, 70)]


@pytest.fixture(scope="module")
def best():
    return Kernels(supported_variants()[0], 2)


def run(folder, kernels, store, **memory):
    description = verify(Path(folder), kernels)
    assert not isinstance(description, str), description
    checkpoint = Module.of(map_tensors(safetensors_files(Path(folder))))
    read_description(description).build(graph := Graph(store, kernels.library), checkpoint)
    return np.concatenate(run_invariantly(graph, kernels, PROMPTS, "logits", **memory))


@torch.no_grad()
def reference(folder):
    model = reference_model(folder)
    return torch.cat(
        [model(torch.tensor([ids]), use_cache=False).logits[0] for ids in PROMPTS]
    ).numpy()


@pytest.mark.parametrize("case", CASES)
def test_logits(best, tmp_path, case):
    name, sizes = CASES[case]
    folder = build_text_model(tmp_path, name, **ODD | sizes)
    expected = reference(folder)
    assert relative_error(run(folder, best, Store(best)), expected) < 5e-5
    quantized = run(folder, best, Store(best, Format.Q8_0), cache_format=Format.F16)
    assert np.median(list(map(relative_error, quantized, expected))) < 0.1


def test_nemotron_h_attends_past_the_window_in_its_config():
    sizes = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "n_groups")
    config = dict.fromkeys((*sizes, "ssm_state_size", "sliding_window"), 2)
    assert read_description(config | {"model_type": "nemotron_h"}).window(0) == 0


def test_every_text_family_has_a_case():
    assert {name for name in FAMILIES if "_vl" not in name} <= CASES.keys()


def test_mxfp4_experts_are_read_as_stored(best, tmp_path):
    folder = Path(build_text_model(tmp_path, "gpt_oss", hidden_size=64, initializer_range=0.15))
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = plain[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(plain, folder / "model.safetensors")
    expected = reference(folder)
    rest = {name: each for name, each in plain.items() if not name.endswith("_proj")}
    save_file(rest | packed, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    actual = run(folder, best, store := Store(best))
    assert store.num_bytes[Format.MXFP4]
    assert np.median(list(map(relative_error, actual, expected))) < 0.02
