"""The parts of a config that several architectures share."""

from typing import Any

from ..errors import NotServed
from ..json_types import is_list
from .metadata import Metadata
from .rope import read_rope

Config = dict[str, Any]
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SIGMOID = 2
SSM_KEYS = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


def transformer(m: Metadata, model_type: str, heads: int = 0) -> Config:
    """`heads` stands for the layers' numbers of heads, if those may differ."""
    m.ignore("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "n_deepstack_layers")
    return {
        "model_type": model_type,
        "vocab_size": m.rows("token_embd.weight"),
        "hidden_size": m.count("embedding_length"),
        "num_hidden_layers": m.num_layers,
        "num_attention_heads": heads or m.count("attention.head_count"),
        "max_position_embeddings": m.count("context_length"),
        "tie_word_embeddings": not m.has("output.weight"),
    }


def attention(m: Metadata, heads: int = 0) -> Config:
    heads = heads or m.count("attention.head_count")
    kv_heads = m.count("attention.head_count_kv", heads)
    head_dim = m.count("attention.key_length", m.count("embedding_length") // heads or None)
    m.require(heads % kv_heads == 0, "attention.head_count_kv")
    m.serve_if(m.count("attention.value_length", head_dim) == head_dim, "attention.value_length")
    return {
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "attention_bias": m.has("attn_q.bias") or m.has("attn_qkv.bias"),
    }


def decoder(m: Metadata, model_type: str, heads: int = 0) -> Config:
    config = transformer(m, model_type, heads) | attention(m, heads)
    return config | {
        "rope_parameters": read_rope(m, config["head_dim"]),
        "intermediate_size": m.count("feed_forward_length", 0),
        "hidden_act": "silu",
        "mlp_bias": m.has("ffn_down.bias"),
        "rms_norm_eps": m.number("attention.layer_norm_rms_epsilon"),
        "sliding_window": None,
        "layer_types": [FULL] * m.num_layers,
    }


def experts(m: Metadata, key: str) -> Config:
    """`key` is the family's name for the number of experts."""
    count, used = m.count("expert_count", 0), m.count("expert_used_count", 0)
    m.require(0 < used <= count or not count, "expert_used_count")
    return {key: count, "num_experts_per_tok": used}


def grouped_experts(m: Metadata) -> Config:
    """DeepSeek V3's router, which GLM and Nemotron took over."""
    config = experts(m, "n_routed_experts")
    groups = m.count("expert_group_count", 0) or 1
    used = m.count("expert_group_used_count", 0) or 1
    m.require(config["n_routed_experts"] % groups == 0 and used <= groups, "expert_group_count")
    require_sigmoid(m)
    return config | {
        "moe_intermediate_size": m.count("expert_feed_forward_length", 0),
        "n_shared_experts": m.count("expert_shared_count", 0),
        "first_k_dense_replace": m.count("leading_dense_block_count", 0),
        "n_group": groups,
        "topk_group": used,
        "routed_scaling_factor": m.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": bool(m.get("expert_weights_norm", False)),
    }


def require_sigmoid(m: Metadata) -> None:
    is_sigmoid = m.get("expert_gating_func", SIGMOID) == SIGMOID and m.has("exp_probs_b.bias")
    if m.count("expert_count", 0) and not is_sigmoid:
        raise NotServed(f"Enginebay does not serve this {m.header.architecture} model's router")


def layer_pattern(
    m: Metadata, key: str, period: int, kind: str, *, is_full_first: bool = False
) -> list[str]:
    """`key` marks the layers of `kind`, or else gives the period of those that attend fully."""
    if is_list(m.get(key, period)):
        return [kind if is_kind else FULL for is_kind in m.per_layer(key)]
    period = m.count(key, period)
    return [kind if (n + (not is_full_first)) % period else FULL for n in range(m.num_layers)]


def sliding(m: Metadata, period: int, window: int = 0, *, is_full_first: bool = False) -> Config:
    layer_types = layer_pattern(
        m, "attention.sliding_window_pattern", period, SLIDING, is_full_first=is_full_first
    )
    window = m.count("attention.sliding_window", window)
    return {"sliding_window": window, "layer_types": layer_types} if window else {}


def hybrid_layers(m: Metadata, kind: str) -> list[str]:
    """Hybrids mark their recurrent layers by giving them no key-value heads."""
    return [FULL if heads else kind for heads in m.per_layer("attention.head_count_kv", 1)]


def mamba2(m: Metadata, *names: str) -> Config:
    """`names` are the family's for the kernel, the state, the groups, the heads and their size."""
    kernel, state, groups, inner, heads = (m.count(f"ssm.{key}") for key in SSM_KEYS)
    m.require(inner % heads == 0 and heads % groups == 0, "ssm.time_step_rank")
    return dict(zip(names, (kernel, state, groups, heads, inner // heads), strict=True))
