"""Turns each architecture's keys into the config.json that the model was converted from.

Defaults, and the few numbers that no key holds, are those that llama.cpp assumes.
"""

from collections.abc import Callable

from . import encoders, parts
from .metadata import Metadata
from .parts import FULL, LINEAR, SLIDING, SSM_KEYS, Config
from .rope import ORIGINAL_WINDOW, plain_rope, read_rope

SOFTCAPS = ("attn_logit_softcapping", "final_logit_softcapping")


def _llama(m: Metadata) -> Config:
    experts = parts.experts(m, "num_local_experts")
    return (
        parts.decoder(m, "mixtral") | experts
        if experts["num_local_experts"]
        else parts.decoder(m, "llama")
    )


def _mistral3(m: Metadata) -> Config:
    config = _llama(m)
    rope = config["rope_parameters"]
    if mscale := m.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": mscale}
    if not (beta := m.number("attention.temperature_scale", 0)):
        return config
    is_dense_yarn = (config["model_type"], rope["rope_type"]) == ("llama", "yarn")
    m.serve_if(is_dense_yarn, "attention.temperature_scale")
    rope["llama_4_scaling_beta"] = beta
    return config | {"model_type": "ministral3"}


def _smollm3(m: Metadata) -> Config:
    has_rope = parts.layer_pattern(m, "attention.rope_pattern", 4, "rope")
    return parts.decoder(m, "smollm3") | {"no_rope_layers": [int(k == "rope") for k in has_rope]}


def _with_mrope(m: Metadata, config: Config, *, interleaved: bool = True) -> Config:
    sections = m.counts(key := "rope.dimension_sections")[:3]
    m.require(len(sections) == 3, key)
    m.serve_if(interleaved or 2 * sum(sections) == config["head_dim"], key)
    config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": interleaved}
    return config


def _qwen_experts(m: Metadata) -> Config:
    config = parts.experts(m, "num_experts")
    return config | {
        "num_local_experts": config["num_experts"],
        "moe_intermediate_size": m.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": m.count("expert_shared_feed_forward_length", 0),
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _delta_net(m: Metadata, model_type: str) -> Config:
    kernel, key_dim, key_heads, inner, heads = (m.count(f"ssm.{key}") for key in SSM_KEYS)
    m.require(inner % heads == 0 and heads % key_heads == 0, "ssm.time_step_rank")
    period = m.count("full_attention_interval", 4)
    return parts.decoder(m, model_type) | {
        "layer_types": parts.layer_pattern(m, "attention.recurrent_layers", period, LINEAR),
        "linear_conv_kernel_dim": kernel,
        "linear_key_head_dim": key_dim,
        "linear_num_key_heads": key_heads,
        "linear_value_head_dim": inner // heads,
        "linear_num_value_heads": heads,
    }


def _granite(m: Metadata) -> Config:
    config = parts.decoder(m, "granite") | parts.experts(m, "num_local_experts")
    shared = m.count("expert_shared_feed_forward_length", 0)
    has_experts, has_rope = config["num_local_experts"], m.get("rope.scaling.finetuned", True)
    config |= {
        "attention_multiplier": m.number("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": m.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": m.number("residual_scale", 0) or 1.0,
        "logits_scaling": m.number("logit_scale", 0) or 1.0,
        "layer_types": parts.hybrid_layers(m, LINEAR),
    }
    m.ignore("ssm.")
    if has_rope and LINEAR not in config["layer_types"] and not (has_experts and shared):
        return config | {"model_type": "granitemoe" if has_experts else "granite"}
    if LINEAR in config["layer_types"]:
        names = ("d_conv", "d_state", "n_groups", "n_heads", "d_head")
        config |= parts.mamba2(m, *(f"mamba_{name}" for name in names))
        config["mamba_expand"] = m.count("ssm.inner_size") // config["hidden_size"]
    return config | {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": shared if has_experts else config["intermediate_size"],
        "position_embedding_type": "rope" if has_rope else "nope",
        "rope_parameters": config["rope_parameters"] if has_rope else None,
        "mamba_conv_bias": m.has("ssm_conv1d.bias"),
        "mamba_proj_bias": False,
    }


def _nemotron_h(m: Metadata) -> Config:
    config = parts.transformer(m, "nemotron_h") | parts.attention(m) | parts.grouped_experts(m)
    m.ignore("rope.")
    mlp = "moe" if config["n_routed_experts"] else "mlp"
    layers = zip(m.per_layer("feed_forward_length"), parts.hybrid_layers(m, LINEAR), strict=True)
    names = ("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads", "mamba_head_dim")
    epsilon = m.number("attention.layer_norm_epsilon", 1e-5)
    return (config | parts.mamba2(m, *names)) | {
        "layers_block_type": [mlp if width else kind for width, kind in layers],
        "intermediate_size": m.count("feed_forward_length"),
        "moe_shared_expert_intermediate_size": m.count("expert_shared_feed_forward_length", 0),
        "moe_latent_size": m.count("moe_latent_size", 0) or None,
        "layer_norm_epsilon": m.number("attention.layer_norm_rms_epsilon", epsilon),
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "use_conv_bias": m.has("ssm_conv1d.bias"),
    }


def _lfm2(m: Metadata, model_type: str) -> Config:
    config = parts.decoder(m, model_type)
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "layer_types": parts.hybrid_layers(m, "conv"),
        "conv_L_cache": m.count("shortconv.l_cache"),
        "conv_bias": False,
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(m: Metadata) -> Config:
    parts.require_sigmoid(m)
    return (_lfm2(m, "lfm2_moe") | parts.experts(m, "num_experts")) | {
        "moe_intermediate_size": m.count("expert_feed_forward_length"),
        "num_dense_layers": m.count("leading_dense_block_count", 0),
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }


def _gemma(m: Metadata) -> Config:
    return parts.decoder(m, "gemma") | {"hidden_act": "gelu_pytorch_tanh"}


def _later_gemma(m: Metadata, model_type: str, layers_of_27b: int, caps: tuple[int, int]) -> Config:
    config = parts.decoder(m, model_type)
    width = config["hidden_size"] // config["num_attention_heads"]
    del config["hidden_act"]
    return config | {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": width if m.num_layers == layers_of_27b else config["head_dim"],
        **{key: m.number(key, cap) or None for key, cap in zip(SOFTCAPS, caps, strict=True)},
    }


def _gemma2(m: Metadata) -> Config:
    """The first files were converted before there were keys for its caps and its window."""
    return _later_gemma(m, "gemma2", 46, caps=(50, 30)) | parts.sliding(m, 2, 4096)


def _gemma3(m: Metadata) -> Config:
    config = _later_gemma(m, "gemma3_text", 62, caps=(0, 0)) | parts.sliding(m, 6)
    local = plain_rope(m, "rope.freq_base_swa", 10000.0)
    return config | {"rope_parameters": {FULL: config["rope_parameters"], SLIDING: local}}


def _gemma_embedding(m: Metadata) -> Config:
    m.ignore(
        "attention.causal", *(f"dense_{n}_feat_{end}" for n in (2, 3) for end in ("in", "out"))
    )
    return _gemma3(m) | {"use_bidirectional_attention": True}


def _gemma4(m: Metadata) -> Config:
    config = parts.transformer(m, "gemma4_text") | parts.sliding(m, 6, 512)
    config |= _gemma4_attention(m, config["layer_types"])
    experts, widths = parts.experts(m, "num_experts"), m.per_layer("feed_forward_length")
    shared = m.count("attention.shared_kv_layers", 0)
    m.require(shared < m.num_layers, "attention.shared_kv_layers")
    return config | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": m.number("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": m.number("final_logit_softcapping", 0) or None,
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": m.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": experts["num_experts"] > 0,
        "num_experts": experts["num_experts"] or None,
        "top_k_experts": experts["num_experts_per_tok"] or None,
        "moe_intermediate_size": m.count("expert_feed_forward_length", 0) or None,
    }


def _gemma4_attention(m: Metadata, kinds: list[str]) -> Config:
    """The layers that attend fully have wider heads, of which RoPE turns only a part."""
    kv_heads = m.per_layer("attention.head_count_kv")
    heads = m.count("attention.head_count")
    m.require(all(n and heads % n == 0 for n in kv_heads), "attention.head_count_kv")
    m.serve_if(kinds[0] == SLIDING and kinds[-1] == FULL, "attention.sliding_window_pattern")
    wide, narrow = m.count("attention.key_length"), m.count("attention.key_length_swa")
    for key in ("attention.value_length", "rope.dimension_count"):
        m.serve_if((m.count(key, wide), m.count(f"{key}_swa", narrow)) == (wide, narrow), key)
    turned = m.factors("rope_freqs.weight", wide // 2).count(1.0) / (wide // 2)
    partial = {"rope_type": "proportional", "partial_rotary_factor": turned}
    full = [n for n, kind in enumerate(kinds) if kind == FULL]
    return {
        "head_dim": narrow,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            f"{n:0{len(str(full[-1]))}}": {"head_dim": wide, "num_key_value_heads": kv_heads[n]}
            for n in full
        },
        "attention_bias": False,
        "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in m.header.tensors,
        "rope_parameters": {
            FULL: plain_rope(m, "rope.freq_base", 1e6) | partial,
            SLIDING: plain_rope(m, "rope.freq_base_swa", 10000.0),
        },
    }


def _phi2(m: Metadata) -> Config:
    config = parts.transformer(m, "phi") | parts.attention(m)
    return config | {
        "rope_parameters": read_rope(m, config["head_dim"]),
        "intermediate_size": m.count("feed_forward_length"),
        "hidden_act": "gelu_new",
        "layer_norm_eps": m.number("attention.layer_norm_epsilon"),
        "qk_layernorm": False,
    }


def _phi3(m: Metadata) -> Config:
    config = parts.decoder(m, "phi3")
    del config["layer_types"]
    return config | {
        "sliding_window": m.count("attention.sliding_window", 0) or None,
        ORIGINAL_WINDOW: config["rope_parameters"].get(ORIGINAL_WINDOW, m.count("context_length")),
    }


def _gpt_oss(m: Metadata) -> Config:
    config = (
        parts.decoder(m, "gpt_oss")
        | parts.sliding(m, 2, 128)
        | parts.experts(m, "num_local_experts")
    )
    width = m.count("expert_feed_forward_length")
    return config | {"intermediate_size": width, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}


def _glm4_moe(m: Metadata) -> Config:
    has_norms = m.has("attn_q_norm.weight")
    return parts.decoder(m, "glm4_moe") | parts.grouped_experts(m) | {"use_qk_norm": has_norms}


def _minimax_m2(m: Metadata) -> Config:
    parts.require_sigmoid(m)
    m.ignore("expert_feed_forward_length")
    return parts.decoder(m, "minimax_m2") | parts.experts(m, "num_local_experts")


def _laguna(m: Metadata) -> Config:
    heads = m.per_layer("attention.head_count")
    config = parts.decoder(m, "laguna", heads[0]) | parts.experts(m, "num_experts")
    parts.require_sigmoid(m)
    m.serve_if(m.get("expert_weights_norm", False), "expert_weights_norm")
    m.ignore("expert_feed_forward_length", "leading_dense_block_count")
    m.ignore("expert_shared_count", "expert_shared_feed_forward_length")
    full = config["rope_parameters"]
    if gain := m.number("rope.scaling.yarn_attn_factor", 0):
        full["attention_factor"] = gain
    local = plain_rope(m, "rope.freq_base_swa", full["rope_theta"])
    turned = m.count("rope.dimension_count_swa", config["head_dim"])
    local["partial_rotary_factor"] = turned / config["head_dim"]
    config |= parts.sliding(m, 4, is_full_first=True)
    return config | {
        "num_attention_heads_per_layer": heads,
        "moe_routed_scaling_factor": m.number("expert_weights_scale", 0) or 1.0,
        "rope_parameters": {FULL: full, SLIDING: local},
    }


def _deepseek2(m: Metadata) -> Config:
    config = parts.transformer(m, "deepseek_v3") | parts.grouped_experts(m)
    # Newer files give the latent vector's sizes as the heads', and the heads' under other keys.
    key_dim = m.count("attention.key_length_mla", m.count("attention.key_length"))
    value_dim = m.count("attention.value_length_mla", m.count("attention.value_length"))
    m.require((rope_dim := m.count("rope.dimension_count")) < key_dim, "rope.dimension_count")
    m.ignore("attention.head_count_kv")
    rope = read_rope(m, rope_dim)
    if mscale := 10 * m.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    return config | {
        "intermediate_size": m.count("feed_forward_length"),
        "hidden_act": "silu",
        "rms_norm_eps": m.number("attention.layer_norm_rms_epsilon"),
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": m.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": m.count("attention.kv_lora_rank"),
        "head_dim": rope_dim,
        "qk_head_dim": key_dim,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
        "attention_bias": False,
        "rope_interleave": True,
        "rope_parameters": rope,
    }


ARCHITECTURES: dict[str, Callable[[Metadata], Config]] = {
    "bert": encoders.bert,
    "deepseek2": _deepseek2,
    "gemma": _gemma,
    "gemma-embedding": _gemma_embedding,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "laguna": _laguna,
    "lfm2": lambda m: _lfm2(m, "lfm2"),
    "lfm2moe": _lfm2_moe,
    "llama": _llama,
    "minimax-m2": _minimax_m2,
    "mistral3": _mistral3,
    "modern-bert": encoders.modern_bert,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "nomic-bert": encoders.nomic_bert,
    "phi2": _phi2,
    "phi3": _phi3,
    "qwen2": lambda m: parts.decoder(m, "qwen2"),
    "qwen2vl": lambda m: _with_mrope(m, parts.decoder(m, "qwen2_5_vl_text"), interleaved=False),
    "qwen3": lambda m: parts.decoder(m, "qwen3"),
    "qwen35": lambda m: _with_mrope(m, _delta_net(m, "qwen3_5_text")),
    "qwen35moe": lambda m: _with_mrope(m, _delta_net(m, "qwen3_5_moe_text") | _qwen_experts(m)),
    "qwen3moe": lambda m: parts.decoder(m, "qwen3_moe") | _qwen_experts(m),
    "qwen3next": lambda m: _delta_net(m, "qwen3_next") | _qwen_experts(m),
    "qwen3vl": lambda m: _with_mrope(m, parts.decoder(m, "qwen3_vl_text")),
    "qwen3vlmoe": lambda m: _with_mrope(
        m, parts.decoder(m, "qwen3_vl_moe_text") | _qwen_experts(m)
    ),
    "smollm3": _smollm3,
}
"""By the header's `general.architecture`."""
