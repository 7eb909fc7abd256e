"""Tiny checkpoints of language models inside a vision wrapper, with their real processors."""

import torch
import transformers as hf

from tests.tiny_models import (
    ARCHITECTURES,
    DECODER,
    GEMMA_4,
    HIDDEN_SIZE,
    LLAMA_4,
    build_tokenizer,
    save_model,
)

ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
SQUARE = {"image_size": 32, "patch_size": 8}


def build_vision_model(folder, model_type, *, dtype=torch.float32, **text_overrides):
    """Save a model of one of `WRAPPERS`. Its processor's `image_token` stands for an image."""
    processor, text, fields = WRAPPERS[model_type]()
    config = hf.AutoConfig.for_model(model_type, text_config=text | text_overrides, **fields)
    config.tie_word_embeddings = text_overrides.get("tie_word_embeddings", False)
    return save_model(folder, hf.AutoModelForImageTextToText, config, processor, dtype)


def _tokenizer(*unnamed, **named):
    tokenizer = build_tokenizer(extra_special_tokens=named)
    tokenizer.add_tokens(list(unnamed), special_tokens=True)
    return tokenizer


def _gemma3():
    tokenizer = _tokenizer(
        "<pad>", boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<soft>"
    )
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    fields = {"vision_config": ENCODER | SQUARE, "mm_tokens_per_image": 16}
    fields["image_token_index"] = tokenizer.image_token_id
    processor = hf.Gemma3Processor(images, tokenizer, image_seq_length=16)
    return processor, ARCHITECTURES["gemma3_text"], fields


def _gemma4():
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokenizer = _tokenizer(
        **marks, audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>"
    )
    images = hf.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70)
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
    )
    vision = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
    fields = {
        "vision_config": vision | {"position_embedding_size": 80, "use_clipped_linears": True}
    }
    fields["audio_config"] = {key: ENCODER[key] for key in ENCODER if key != "intermediate_size"}
    fields["audio_config"] |= {"subsampling_conv_channels": [128, 2], "output_proj_dims": 24}
    fields["audio_token_id"] = tokenizer.audio_token_id
    fields["image_token_id"] = tokenizer.image_token_id
    return processor, GEMMA_4 | {"use_bidirectional_attention": "vision"}, fields


def _mistral3():
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = hf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    processor = hf.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2)
    vision = ENCODER | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 8}
    fields = {"vision_config": vision, "image_token_index": processor.image_token_id}
    return processor, DECODER | {"model_type": "mistral", "sliding_window": None}, fields


def _llama4():
    marks = ("image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator")
    tokenizer = _tokenizer(*(f"<|{mark}|>" for mark in marks))
    images = hf.Llama4ImageProcessor(size={"height": 32, "width": 32}, max_patches=2)
    sizes = {"intermediate_size": 64, "projector_input_dim": 16, "projector_output_dim": 16}
    fields = {"vision_config": ENCODER | SQUARE | sizes | {"vision_output_dim": 16}}
    fields["image_token_index"] = tokenizer.convert_tokens_to_ids("<|patch|>")
    return hf.Llama4Processor(images, tokenizer, patch_size=8), LLAMA_4, fields


def _smolvlm():
    tokenizer = _tokenizer("<fake_token_around_image>", "<global-img>", "<video>")
    size = {"longest_edge": 32}
    images = hf.SmolVLMImageProcessor(size=size, max_image_size=size, do_image_splitting=False)
    processor = hf.SmolVLMProcessor(images, tokenizer, hf.SmolVLMVideoProcessor(), image_seq_len=4)
    fields = {"vision_config": ENCODER | SQUARE, "image_token_id": processor.image_token_id}
    return processor, DECODER | {"model_type": "llama"}, fields | {"pad_token_id": 0}


def _qwen(processor_class, video_class, text, vision):
    tokenizer = _tokenizer()
    sizes = {"size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}, "patch_size": 4}
    processor = processor_class(
        image_processor=hf.Qwen2VLImageProcessor(**sizes),
        video_processor=video_class(**sizes),
        tokenizer=tokenizer,
    )
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
    rope["partial_rotary_factor"] = 8 / text.get("head_dim", 8)
    vision = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.3} | vision
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    fields = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>")
        for name, mark in marks.items()
    }
    return processor, text | {"rope_parameters": rope}, fields | {"vision_config": vision}


def _qwen2_vl():
    vision = {"embed_dim": 16, "hidden_size": HIDDEN_SIZE}
    return _qwen(hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor, DECODER, vision)


def _qwen2_5_vl():
    vision = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": HIDDEN_SIZE}
    vision["fullatt_block_indexes"] = [0]
    return _qwen(hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, DECODER, vision)


def _qwen3(text, **vision):
    vision |= {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": HIDDEN_SIZE}
    vision["num_position_embeddings"] = 16
    return _qwen(hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, text, vision)


WRAPPERS = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "llama4": _llama4,
    "smolvlm": _smolvlm,
    "qwen2_vl": _qwen2_vl,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": lambda: _qwen3(DECODER | {"head_dim": 8}, deepstack_visual_indexes=[0]),
    "qwen3_5": lambda: _qwen3(ARCHITECTURES["qwen3_5_text"]),
}
