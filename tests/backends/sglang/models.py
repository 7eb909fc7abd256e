"""Tiny random checkpoints of families that SGLang implements itself, with their processors."""

import torch
import transformers
from safetensors.torch import load, save_file

from tests.checkpoints import SMOLLM, fetch

TEXT = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
AUDIO = "<|audio_bos|><|AUDIO|><|audio_eos|>"


def save_vision_model(folder):
    names = ("vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer, (start, end, image, video) = _tokenizer(names)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 128,
            "fullatt_block_indexes": [1],
            "initializer_range": 0.2,
        },
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    # As in Gemma 3 1B, the tokenizer has a token that the model has no logit for.
    tokenizer.add_tokens(["<|beyond_the_logits|>"], special_tokens=True)
    processor = transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
    )
    return _save(transformers.Qwen2_5_VLForConditionalGeneration, config, processor, folder)


def save_audio_model(folder):
    tokenizer, (_, _, audio) = _tokenizer(("audio_bos", "audio_eos", "AUDIO"))
    config = transformers.Qwen2AudioConfig(
        text_config=TEXT | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        audio_config={
            "d_model": 32,
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 32,
        },
        audio_token_index=audio,
    )
    processor = transformers.Qwen2AudioProcessor(
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer=tokenizer,
    )
    saved = _save(transformers.Qwen2AudioForConditionalGeneration, config, processor, folder)
    # transformers 5.19 doubles a prefix on saving, which no published checkpoint has.
    path = folder / "model.safetensors"
    weights = load(path.read_bytes())
    renamed = {name.replace(".model.model.", ".model."): each for name, each in weights.items()}
    save_file(renamed, path, {"format": "pt"})
    return saved


def _tokenizer(names):
    tokenizer = transformers.AutoTokenizer.from_pretrained(fetch(SMOLLM, weights=False))
    tokens = [f"<|{name}|>" for name in names]
    tokenizer.add_tokens(tokens, special_tokens=True)
    return tokenizer, tokenizer.convert_tokens_to_ids(tokens)


def _save(model_class, config, processor, folder):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
