"""Builds a tiny model of each family, and converts it with llama.cpp's own converter.

Usage: python -m tests.llama_cpp.families LLAMA_CPP_SOURCE FOLDER

The converter needs the `gguf` package of its own release, so it gets a process to itself.
"""

import json
import sys
from copy import deepcopy
from pathlib import Path

from tests.tiny_models import DECODER, SLIDING, SPECIAL_TOKENS, build_tokenizer, save_model

# Every row is a whole number of blocks of 32. The Gemma converter cuts padding from the vocabulary.
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
BASE = DECODER | {"vocab_size": VOCAB_SIZE, "hidden_size": 128, "initializer_range": 0.1}
WIDE_HEADS = {"head_dim": 64}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "norm_topk_prob": True}
ROUTED = EXPERTS | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
ROUTED |= {"routed_scaling_factor": 2.5, "scoring_func": "sigmoid"}
DELTA_NET = WIDE_HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
}
SHARED = {"shared_expert_intermediate_size": 96}
GRANITE = {"residual_multiplier": 0.5, "attention_multiplier": 0.2}
GRANITE |= {"embedding_multiplier": 3.0, "logits_scaling": 2.0}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE_H = {"layer_types": ["linear_attention", "full_attention"], "mamba_chunk_size": 8}
GRANITE_H |= {"mamba_n_heads": 4, "mamba_d_state": 16, "position_embedding_type": "nope"}
GEMMA = WIDE_HEADS | {"tie_word_embeddings": True, "query_pre_attn_scalar": 64}
GEMMA_4 = {"head_dim": 32, "global_head_dim": 64, "tie_word_embeddings": True} | SLIDING
GEMMA_4 |= {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2}
NEMOTRON = {"head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16}
NEMOTRON |= {"n_groups": 2, "chunk_size": 8, "num_hidden_layers": 3}
LFM2 = {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": True}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 64, "v_head_dim": 32}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "first_k_dense_replace": 1}


def rope(kind, **parameters):
    original = {} if kind in ("default", "linear") else {"original_max_position_embeddings": 256}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0} | original | parameters}


LAGUNA_ROPES = {
    "full_attention": rope("yarn", factor=4.0, partial_rotary_factor=0.5)["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
FAMILIES = {
    "llama": ("llama", rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "llama-fused": ("llama", {"attention_bias": True} | rope("linear", factor=2.0)),
    "mistral": ("mistral", WIDE_HEADS | {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", rope("yarn", factor=4.0)),
    "qwen3": ("qwen3", WIDE_HEADS | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", WIDE_HEADS | QWEN_EXPERTS),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | QWEN_EXPERTS | SHARED),
    "qwen3_5_moe-fused": ("qwen3_5_moe_text", DELTA_NET | QWEN_EXPERTS | SHARED),
    # Rows of 256, which the K-quants need.
    "qwen3_5-wide": (
        "qwen3_5_text",
        DELTA_NET | {"hidden_size": 256, "intermediate_size": 256, "linear_num_value_heads": 8},
    ),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS | SHARED),
    "qwen2_5_vl": ("qwen2_5_vl", rope("default", mrope_section=[4, 6, 6])),
    "qwen3_vl": ("qwen3_vl", WIDE_HEADS | rope("default", mrope_section=[12, 10, 10])),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE_EXPERTS),
    "granite_h": (
        "granitemoehybrid",
        GRANITE | GRANITE_H | {"shared_intermediate_size": 64, "num_local_experts": 0},
    ),
    "granite_h_moe": (
        "granitemoehybrid",
        GRANITE_EXPERTS | GRANITE_H | {"shared_intermediate_size": 96},
    ),
    "gemma": ("gemma", GEMMA),
    "gemma2": ("gemma2", GEMMA | SLIDING | {"attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "sliding_window": 12}),
    "gemma4": (
        "gemma4_text",
        GEMMA_4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA_4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "phi": ("phi", {"intermediate_size": 512, "num_key_value_heads": 4}),
    "phi3": (
        "phi3",
        # llama.cpp takes the long factors if its context, of 256 at the least, is any larger.
        rope("longrope", short_factor=[1.0, 1.5] * 6, long_factor=[4.0, 2.0] * 6)
        | {"original_max_position_embeddings": 256, "partial_rotary_factor": 0.75},
    ),
    "gpt_oss": (
        "gpt_oss",
        SLIDING
        | rope("yarn", factor=4.0, truncate=False)
        | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "glm4_moe": ("glm4_moe", WIDE_HEADS | ROUTED | {"use_qk_norm": True, "attention_bias": True}),
    "deepseek_v3": (
        "deepseek_v3",
        ROUTED | LATENT | rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0),
    ),
    "laguna": (
        "laguna",
        QWEN_EXPERTS
        | SHARED
        | {
            "head_dim": 32,
            "num_attention_heads_per_layer": [4, 6],
            "moe_routed_scaling_factor": 2.5,
        }
        | {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 12}
        | {"rope_parameters": LAGUNA_ROPES},
    ),
    "minimax_m2": (
        "minimax_m2",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "rotary_dim": 16}
        | {"scoring_func": "sigmoid"}
        | rope("default", partial_rotary_factor=0.5),
    ),
    "lfm2": ("lfm2", LFM2 | {"intermediate_size": 256}),
    "lfm2_moe": ("lfm2_moe", LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*"}),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON
        | ROUTED
        | {"hybrid_override_pattern": "ME*", "moe_shared_expert_intermediate_size": 96},
    ),
}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
TOWER |= {"out_hidden_size": 128, "deepstack_visual_indexes": []}


def auto_class(name):
    import transformers as hf

    return hf.AutoModelForImageTextToText if name.endswith("_vl") else hf.AutoModelForCausalLM


def build(name, folder):
    import transformers as hf

    model_type, fields = FAMILIES[name]
    fields = BASE | fields
    if name.endswith("_vl"):
        fields = {"text_config": fields, "vision_config": TOWER, "tie_word_embeddings": False}
    config = hf.AutoConfig.for_model(model_type, **fields)
    save_model(folder, auto_class(name), config, build_tokenizer())
    # The converter knows these two families only as their publishers wrote them.
    saved = json.loads((folder / "config.json").read_text())
    if model_type == "granitemoehybrid":
        saved["layer_types"] = ["mamba", "attention"]
    if model_type == "nemotron_h":
        saved["hybrid_override_pattern"] = fields["hybrid_override_pattern"]
    if name in ("granite_h", "nemotron_h"):
        for key in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
            saved.pop(key, None)
    (folder / "config.json").write_text(json.dumps(saved))


def convert(folder):
    import conversion
    import gguf

    from tests.gguf_files import add_metadata, byte_vocabulary

    config = json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])
    # It accepts only vocabularies that it knows, and these models have the tests' own.
    converter.set_vocab = lambda self: add_metadata(self.gguf_writer, byte_vocabulary(VOCAB_SIZE))
    converter.no_mtp = True
    fuses = folder.name.endswith("-fused")
    # llama.cpp expects certain tokens of a model whose name has phi3 in it.
    options = {"model_name": "tiny", "fuse_qkv": fuses, "fuse_gate_up_exps": fuses}
    if (
        folder.name == "nemotron_h"
    ):  # With transformers' defaults filled in, it looks like a mixture.
        options["hparams"] = config
    for kind in ("ALL_F32", "MOSTLY_Q8_0"):
        file = folder.with_name(f"{folder.name}-{kind.partition('_')[2]}.gguf")
        converter(folder, gguf.LlamaFileType[kind], file, eager=True, **deepcopy(options)).write()


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for name in FAMILIES:
        if not (target / f"{name}-Q8_0.gguf").exists():
            build(name, target / name)
            convert(target / name)
