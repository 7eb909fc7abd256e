import random

import pytest

from enginebay.common.errors import LoadError, NotServed
from enginebay.common.gguf.config import read_config
from enginebay.common.gguf.header import Header, read_header
from tests.gguf_files import HEADERS, write_family


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {name: read_header(write_family(folder / f"{name}.gguf", name)) for name in HEADERS}


def changed(header, keys):
    keys = {f"{header.architecture}.{key}": value for key, value in keys.items()}
    metadata = {key: value for key, value in (header.metadata | keys).items() if value is not None}
    return Header(header.path, metadata, header.tensors)


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("mixtral", {}, {"model_type": "mixtral", "num_local_experts": 4}),
        ("smollm3", {"attention.rope_pattern": None}, {"no_rope_layers": [1, 1, 1, 0]}),
        ("granitemoe", {}, {"model_type": "granitemoe", "logits_scaling": 2.0}),
        ("granite_h", {}, {"rope_parameters": None, "mamba_d_head": 64}),
        ("gemma2", {"block_count": 46}, {"query_pre_attn_scalar": 32}),
        (
            "gemma2",
            {"attn_logit_softcapping": None, "final_logit_softcapping": None},
            {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        ),
        ("gemma3", {}, {"final_logit_softcapping": None}),
        ("gemma3", {}, {"layer_types": ["sliding_attention"] * 5 + ["full_attention"]}),
        ("gemma4", {}, {"use_double_wide_mlp": True, "attention_k_eq_v": False}),
        ("gemma4_moe", {}, {"top_k_experts": 2, "attention_k_eq_v": True}),
        (
            "qwen3_5",
            {"attention.recurrent_layers": None, "full_attention_interval": 2},
            {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 6},
        ),
        (
            "nemotron_h_moe",
            {"rope.dimension_count": 77},
            {"layers_block_type": ["linear_attention", "moe", "full_attention"]},
        ),
        ("deepseek_v3", {}, {"qk_nope_head_dim": 32, "v_head_dim": 32, "topk_group": 2}),
    ],
)
def test_the_config_has_the_checkpoints_settings(headers, name, keys, expected):
    config = read_config(changed(headers[name], keys))
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("deepseek_v3", {"expert_gating_func": 1}),
        ("llama", {"rope.scaling.factor": 2.0}),
        ("qwen2", {"attention.value_length": 16}),
        ("qwen2_5_vl", {"rope.dimension_sections": [1 << 30, 6, 6, 0]}),
        ("lfm2", {"attention.sliding_window": 8}),
    ],
)
def test_a_variant_that_the_family_cannot_hold_is_not_served(headers, name, keys):
    with pytest.raises(NotServed):
        read_config(changed(headers[name], keys))


@pytest.mark.parametrize("name", HEADERS)
def test_any_value_gives_a_config_or_a_load_error(headers, name):
    header, rng, refused = headers[name], random.Random(name), 0
    read_config(header)
    values = [None, 0, 1, 3, -1, 2**63, 0.5, 1e38, float("nan"), True, "x", [], [0] * 6, [1, 2.5]]
    for key in HEADERS[name][1]:
        for value in values:
            other = {rng.choice(list(HEADERS[name][1])): rng.choice(values)}
            for keys in ({key: value}, other | {key: value}):
                try:
                    read_config(changed(header, keys))
                except LoadError:
                    refused += 1
    assert refused > 100
