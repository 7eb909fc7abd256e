"""What each family's checkpoint calls the tensors of a GGUF file.

The `gguf` package's map goes the other way, from every family's names to one, so it cannot say
which of them a family uses.
"""

from .metadata import LAYER
from .rope import FACTOR_TENSORS

SUFFIXES = ("weight", "bias")


def _mlp(module: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def _projections(module: str) -> dict[str, str]:
    return {f"attn_{name[0]}": f"{module}.{name}" for name in ("query", "key", "value")}


def _moe(module: str, router: str = "gate") -> dict[str, str]:
    """A layer's experts are stacked, in one tensor for each projection."""
    return _mlp(f"{module}.experts", "_exps") | {
        "ffn_gate_inp": f"{module}.{router}",
        "exp_probs_b.bias": f"{module}.{router}.e_score_correction_bias",
    }


def _attention(module: str) -> dict[str, str]:
    names = {f"attn_{part}": f"{module}.{part}_proj" for part in "qkv"}
    return names | {"attn_output": f"{module}.o_proj"}


def _mamba2(module: str) -> dict[str, str]:
    names = {"in": "in_proj", "out": "out_proj", "dt.bias": "dt_bias", "a": "A_log", "d": "D"}
    names |= {"conv1d": "conv1d", "norm": "norm"}
    return {f"ssm_{theirs}": f"{module}.{ours}" for theirs, ours in names.items()}


# The names of a model's own tensors start with a slash. The others are within a layer.
LLAMA = {
    "/layers": "model.layers",
    "/token_embd": "model.embed_tokens",
    "/output_norm": "model.norm",
    "/output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **_attention("self_attn"),
    **_mlp("mlp"),
}
QWEN3 = LLAMA | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
QWEN3_MOE = QWEN3 | _moe("mlp")
POST_ATTENTION_NORM = {"post_attention_norm": "post_attention_layernorm"}
QWEN3_5 = {
    **QWEN3_MOE,
    **POST_ATTENTION_NORM,
    **_mamba2("linear_attn"),
    **_mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
}
GLM4_MOE = QWEN3_MOE | POST_ATTENTION_NORM | _mlp("mlp.shared_experts", "_shexp")
GEMMA2 = {
    **QWEN3,
    **POST_ATTENTION_NORM,
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA4 = GEMMA2 | {
    "/per_layer_token_embd": "model.embed_tokens_per_layer",
    "/per_layer_model_proj": "model.per_layer_model_projection",
    "/per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **_mlp("experts", "_exps"),
}
GRANITE_MOE = {
    **LLAMA,
    **_moe("block_sparse_moe", "router.layer"),
    **_mamba2("mamba"),
    **_mlp("shared_mlp"),
    **_mlp("shared_mlp", "_shexp"),
}
LFM2 = LLAMA | {
    "/token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    **{"ffn_gate": "feed_forward.w1", "ffn_up": "feed_forward.w3", "ffn_down": "feed_forward.w2"},
    **_moe("feed_forward"),
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
NEMOTRON_H = {
    "/layers": "backbone.layers",
    "/token_embd": "backbone.embeddings",
    "/output_norm": "backbone.norm_f",
    "/output": "lm_head",
    "attn_norm": "norm",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    **(_attention("mixer") | _mamba2("mixer") | _mlp("mixer") | _moe("mixer")),
    **_mlp("mixer.shared_experts", "_shexp"),
}
DEEPSEEK_V3 = GLM4_MOE | {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
}
PHI = LLAMA | {
    "/output_norm": "model.final_layernorm",
    **{"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
}
BERT = {
    "/layers": "encoder.layer",
    "/token_embd": "embeddings.word_embeddings",
    "/token_types": "embeddings.token_type_embeddings",
    "/position_embd": "embeddings.position_embeddings",
    "/token_embd_norm": "embeddings.LayerNorm",
    "/cls": "pooler.dense",
    "/cls.output": "classifier",
    **_projections("attention.self"),
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
MODERN_BERT = {
    "/layers": "layers",
    "/token_embd": "embeddings.tok_embeddings",
    "/token_embd_norm": "embeddings.norm",
    "/output_norm": "final_norm",
    **{"/cls": "head.dense", "/cls.norm": "head.norm", "/cls.output": "classifier"},
    **_projections("attn"),
    **{"attn_norm": "attn_norm", "attn_output": "attn.Wo"},
    **{"ffn_norm": "mlp_norm", "ffn_up": "mlp.Wi", "ffn_down": "mlp.Wo"},
}
NOMIC_BERT = {
    "/layers": "encoder.layers",
    "/token_embd": "embeddings.word_embeddings",
    "/token_types": "embeddings.token_type_embeddings",
    "/token_embd_norm": "emb_ln",
    **_projections("attn"),
    **{"attn_output": "attn.out_proj", "attn_output_norm": "norm1", "layer_output_norm": "norm2"},
    **{"ffn_up": "mlp.fc11", "ffn_gate": "mlp.fc12", "ffn_down": "mlp.fc2"},
}
NAMES = {
    **dict.fromkeys(("llama", "ministral3", "smollm3", "granite", "gemma"), LLAMA),
    **dict.fromkeys(("qwen2", "qwen2_5_vl_text"), LLAMA),
    **dict.fromkeys(("qwen3", "qwen3_vl_text"), QWEN3 | {"/cls.output": "score"}),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text"), QWEN3_MOE),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), QWEN3_5),
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA2 | {"/dense_2": "dense_2", "/dense_3": "dense_3"},
    **dict.fromkeys(("granitemoe", "granitemoehybrid"), GRANITE_MOE),
    **dict.fromkeys(("lfm2", "lfm2_moe"), LFM2),
    "bert": BERT,
    "modernbert": MODERN_BERT,
    "nomic_bert": NOMIC_BERT,
    "deepseek_v3": DEEPSEEK_V3,
    "gemma4_text": GEMMA4,
    "glm4_moe": GLM4_MOE,
    "gpt_oss": {
        **(LLAMA | POST_ATTENTION_NORM | _moe("mlp", "router")),
        "attn_sinks.weight": "self_attn.sinks",
    },
    "laguna": QWEN3_MOE
    | _mlp("mlp.shared_expert", "_shexp")
    | {"attn_gate": "self_attn.g_proj", "exp_probs_b.bias": "mlp.experts.e_score_correction_bias"},
    "minimax_m2": QWEN3_MOE | {"exp_probs_b.bias": "mlp.e_score_correction_bias"},
    "mixtral": LLAMA | _moe("block_sparse_moe"),
    "nemotron_h": NEMOTRON_H,
    "phi": PHI,
    "phi3": LLAMA | {"ffn_up": "mlp.gate_up_proj"},
    "qwen3_next": QWEN3_5
    | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"},
}
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""Tensors that the converter may join, with the parts whose rows they hold."""

# The families whose tensors the converter changes, by the change.
PAIRED_FOR_ROPE = (
    *("llama", "ministral3", "mixtral", "smollm3", "nemotron_h"),
    *("granite", "granitemoe", "granitemoehybrid"),
)
TILED_VALUE_HEADS = ("qwen3_5_text", "qwen3_5_moe_text")
NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3_text", "qwen3_next", *TILED_VALUE_HEADS)


def checkpoint_name(name: str, model_type: str) -> str | None:
    """None if the family has no such tensor."""
    names, layer = NAMES[model_type], LAYER.fullmatch(name)
    prefix, name = (f"{names['/layers']}.{layer[1]}.", layer[2]) if layer else ("", f"/{name}")
    stem, _, suffix = name.rpartition(".")
    if name in names:
        return prefix + names[name]
    return f"{prefix}{names[stem]}.{suffix}" if stem in names and suffix in SUFFIXES else None


def is_known(name: str, model_type: str) -> bool:
    stem = name.split(".")[-2] if "." in name else name
    return checkpoint_name(name.replace(stem, FUSED.get(stem, (stem,))[0]), model_type) is not None


def is_weight(name: str, prediction_heads: range) -> bool:
    """False for a prediction head's tensors, and for those that hold RoPE's settings."""
    layer = LAYER.fullmatch(name)
    return int(layer[1]) not in prediction_heads if layer else name not in FACTOR_TENSORS
