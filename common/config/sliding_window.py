"""Removes a `sliding_window` from the config of a family that has no such layers.

Merges and conversions leave one behind. The model's own forward pass, and so its training, attends
to everything. transformers' cache would still drop older keys, but only after the prompt, so that
its answer depends on where the prompt ends.
"""

import logging

from .schema import Checkpoint, Settings

log = logging.getLogger(__name__)

FAMILIES_WITHOUT_WINDOW = """
    apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba bitnet cohere
    cosmos3_edge_text dbrx deepseek_v2 deepseek_v3 deepseek_v32 diffllama ernie4_5 ernie4_5_moe
    ernie4_5_vl_moe_text exaone falcon falcon_h1 flex_olmo gemma glm glm4 glm4_moe glm4_moe_lite
    glm4v_moe_text glm4v_text glm_image_text glm_moe_dsa glm_ocr_text gpt_neox gpt_neox_japanese
    granite granite4_vision_text granite_docling_text granitemoe granitemoehybrid granitemoeshared
    helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text hy_v3 hy_v4 hy_v4_vl_text
    hyperclovax internlm3 jais2 jetmoe lfm2 lfm2_moe llama llama4_text longcat_flash minicpm3
    minicpm5_moe minimax_m2 minimax_m3_vl_text mistral_large4_text molmo2_text molmo3_text nemotron
    olmo olmo2 param2moe persimmon phi qwen3_5_moe_text qwen3_5_text qwen4_exp_text qwen4_moe_text
    qwen4_text sarvam_mla sarvam_moe seed_oss solar_open stablelm youtu zamba2
""".split()  # noqa: SIM905
"""The decoders with RoPE whose code in transformers never reads the key. A test compares them."""


def drop_stray_window(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    config = dict(checkpoint.text_section)
    has_own_code = settings.trust_remote_code and "auto_map" in checkpoint.hf_config
    # A GGUF file calls Mistral "llama", and its reader has already settled the window.
    if (
        checkpoint.is_gguf
        or has_own_code
        or config.get("model_type") not in FAMILIES_WITHOUT_WINDOW
    ):
        return checkpoint
    if not (window := config.pop("sliding_window", None)):
        return checkpoint
    if kinds := config.get("layer_types"):
        config["layer_types"] = [kind.replace("sliding_", "full_") for kind in kinds]
    log.info("sliding_window of %s is dropped: %s attends to all", window, config["model_type"])
    return checkpoint.with_text_section(config)
