"""Builders of tiny checkpoints with random weights and a byte-level tokenizer."""

import json

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 288
HIDDEN_SIZE = 32
EOS, BOS, PAD = 256, 257, 258
SPECIAL_TOKENS = (
    *("<|im_end|>", "<|im_start|>", "<|pad|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>", "<image>"),
)
GEMMAS_CONSTANTS = ("mm_input_projection_weight", "position_embedding_table")
"""Weights of their towers that also start at zero or one."""
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Weights this large make the output depend on the context, so that a wrong cache shows.
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": 2,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
    "bos_token_id": BOS,
    "pad_token_id": PAD,
}
DECODER = COMMON | {
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 32,
}
SHARPENED = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 32.0, "llama_4_scaling_beta": 0.5}
SHARPENED |= {"original_max_position_embeddings": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET = HYBRID | {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
# Its last two layers read the keys and values of the first two.
GEMMA_4 = DECODER | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": SLIDING["layer_types"] * 2,
    "sliding_window": 12,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
LLAMA_4 = DECODER | {
    "head_dim": 8,
    "intermediate_size_mlp": 64,
    "num_local_experts": 2,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 12,
    "floor_scale": 8,
    "attn_scale": 0.5,
}
ARCHITECTURES = {
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER | {"head_dim": 16},
    "mistral": DECODER | {"sliding_window": 12},
    "smollm3": DECODER | {"no_rope_layers": [1, 0]},
    "granite": DECODER
    | {"residual_multiplier": 0.5, "attention_multiplier": 0.2}
    | {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "granitemoehybrid": DECODER
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 64}
    | {"mamba_n_heads": 4},
    "ministral": DECODER | SLIDING | {"head_dim": 8},
    "ministral3": DECODER | {"head_dim": 8, "rope_parameters": SHARPENED},
    "gemma": DECODER | {"head_dim": 8},
    "phi": DECODER | {"partial_rotary_factor": 0.5},
    "gemma2": DECODER | SLIDING | {"head_dim": 8, "attn_logit_softcapping": 2.0},
    "gemma3_text": DECODER | SLIDING | {"head_dim": 8},
    "qwen3_moe": DECODER | EXPERTS | {"num_experts": 4},
    "minimax_m2": DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "laguna": DECODER
    | SLIDING
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16, "head_dim": 8}
    | {"num_attention_heads_per_layer": [6, 4], "moe_routed_scaling_factor": 2.5},
    "mixtral": DECODER | {"num_local_experts": 4},
    "granitemoe": DECODER | {"num_local_experts": 4, "attention_multiplier": 0.2},
    "glm4_moe": DECODER | EXPERTS | {"n_routed_experts": 4, "head_dim": 8},
    "gpt_oss": DECODER
    | SLIDING
    | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": GEMMA_4,
    "llama4_text": LLAMA_4,
    "deepseek_v3": DECODER | EXPERTS | LATENT | {"first_k_dense_replace": 1},
    "glm4_moe_lite": DECODER | EXPERTS | LATENT,
    "phi3": DECODER | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "gpt2": COMMON | {"num_attention_heads": 4, "max_position_embeddings": 512},
    "bloom": COMMON | {"num_attention_heads": 4},
    "mamba": COMMON | {"state_size": 4},
    "falcon_mamba": COMMON | {"state_size": 4},
    "jamba": DECODER | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "rwkv": COMMON | {"context_length": 512},
    "recurrent_gemma": DECODER | {"block_types": ["recurrent", "attention"]},
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": DECODER
    | EXPERTS
    | {"layer_types": ["conv", "full_attention"], "num_experts": 4, "num_dense_layers": 1},
    "qwen3_5_text": DECODER | DELTA_NET,
    "qwen3_5_moe_text": DECODER
    | DELTA_NET
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_next": DECODER
    | DELTA_NET
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "granite_h": DECODER
    | HYBRID
    | MAMBA_2
    | {"model_type": "granitemoehybrid", "num_local_experts": 0, "shared_intermediate_size": 64},
    "nemotron_h": DECODER
    | {"layers_block_type": ["linear_attention", "mlp", "full_attention"], "head_dim": 8}
    | {"num_hidden_layers": 3, "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8}
    | {"n_groups": 2, "chunk_size": 8},
    "falcon_h1": DECODER | MAMBA_2 | {"mamba_d_ssm": 64},
}


def build_tokenizer(**fields):
    """One token for each byte, then `SPECIAL_TOKENS`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|pad|>",
        chat_template=CHAT_TEMPLATE,
        **fields,
    )


def build_text_model(folder, model_type="llama", *, dtype=torch.float32, **overrides):
    """Save a causal model of one of `ARCHITECTURES`, and return its folder."""
    fields = {"model_type": model_type} | ARCHITECTURES[model_type] | overrides
    config = hf.AutoConfig.for_model(**fields)
    return save_model(folder, hf.AutoModelForCausalLM, config, build_tokenizer(), dtype)


def build_qwen_vl(folder):
    """Qwen2.5-VL: images and video, with M-RoPE."""
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
    config = hf.Qwen2_5_VLConfig(
        text_config=DECODER | {"rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": HIDDEN_SIZE, "fullatt_block_indexes": [0], "initializer_range": 0.3},
        vision_start_token_id=_special("<|vision_start|>"),
        vision_end_token_id=_special("<|vision_end|>"),
        image_token_id=_special("<|image_pad|>"),
        video_token_id=_special("<|video_pad|>"),
    )
    size = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    processor = hf.Qwen2_5_VLProcessor(
        image_processor=hf.Qwen2VLImageProcessor(size=size),
        video_processor=hf.Qwen2VLVideoProcessor(size=size),
        tokenizer=build_tokenizer(),
        chat_template=CHAT_TEMPLATE,
    )
    return save_model(folder, hf.AutoModelForImageTextToText, config, processor)


def build_llava(folder):
    """LLaVA: 16 tokens for each `<image>`."""
    config = hf.LlavaConfig(
        text_config=DECODER | {"model_type": "llama"},
        vision_config={"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
        | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        | {"num_attention_heads": 2},
        image_token_index=_special("<image>"),
    )
    tokenizer = build_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace(
        "<|vision_start|><|image_pad|><|vision_end|>", "<image>"
    )
    processor = hf.LlavaProcessor(
        image_processor=hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer=tokenizer,
        patch_size=8,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    )
    return save_model(folder, hf.AutoModelForImageTextToText, config, processor)


def build_qwen_audio(folder):
    """Qwen2-Audio, at 16 kHz. Its window holds the 750 tokens of the longest clip."""
    config = hf.Qwen2AudioConfig(
        text_config=DECODER | {"model_type": "qwen2", "max_position_embeddings": 1024},
        audio_config={"num_mel_bins": 16, "d_model": 16, "encoder_layers": 1}
        | {"encoder_attention_heads": 2, "encoder_ffn_dim": 16, "initializer_range": 0.3},
        audio_token_index=_special("<|AUDIO|>"),
    )
    processor = hf.Qwen2AudioProcessor(
        feature_extractor=hf.WhisperFeatureExtractor(feature_size=16),
        tokenizer=build_tokenizer(),
        chat_template=CHAT_TEMPLATE,
    )
    return save_model(folder, hf.AutoModelForMultimodalLM, config, processor)


def build_lora(
    folder,
    base,
    *,
    seed=0,
    targets=("q_proj", "v_proj", "down_proj"),
    auto_class=hf.AutoModelForCausalLM,
):
    """A PEFT adapter for the checkpoint in `base`, strong enough to change its answers."""
    from peft import LoraConfig, get_peft_model

    model = auto_class.from_pretrained(base)
    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=16, target_modules=list(targets), init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _special(token):
    return 256 + SPECIAL_TOKENS.index(token)


def save_model(folder, auto_class, config, preprocessor, dtype=torch.float32):
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    # Norms start at one and biases at zero, which would hide any mistake in handling them.
    for name, parameter in model.state_dict(keep_vars=True).items():
        if name == "final_logits_bias":
            continue
        if "norm" in name or name.endswith(("bias", "scale", "scalar", ".D", *GEMMAS_CONSTANTS)):
            parameter.data += 0.1 * torch.randn_like(parameter)
    (model if dtype == model.dtype else model.to(dtype)).save_pretrained(folder)
    preprocessor.save_pretrained(folder)
    return str(folder)
