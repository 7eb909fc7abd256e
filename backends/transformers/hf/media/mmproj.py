"""Makes transformers' processor and tower weights from a GGUF model's `mmproj` file."""

import copy
from typing import Any

import gguf
import numpy as np
import torch
import transformers as hf

from .....common.errors import LoadError
from .....common.gguf.header import TensorInfo, read_header
from .....common.gguf.projector import Projector
from .....common.gguf.projector_names import BOUNDS
from .....common.text.tokenizer import Tokenizer

QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
TOKENS = {
    "idefics3": {"image_token": "<image>"},
    # Gemma 3's own token for an image's rows is missing from most GGUF vocabularies. Any will do.
    "gemma3": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<pad>",
    },
    "gemma4": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
}


def describe(projector: Projector, own: Tokenizer) -> tuple[hf.ProcessorMixin, hf.PreTrainedConfig]:
    """The processor, and the config of the whole model."""
    named = TOKENS.get(projector.config["model_type"], QWEN_TOKENS)
    ids = {f"{name}_id": own.backend.token_to_id(token) for name, token in named.items()}
    if missing := [token for name, token in named.items() if ids[f"{name}_id"] is None]:
        raise LoadError(
            f"{projector.path} needs the token {missing[0]}, which this model lacks; use the "
            "mmproj that was published with the model"
        )
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=own.backend, extra_special_tokens=named, pad_token=named["image_token"]
    )
    fields: dict[str, Any] = copy.deepcopy(projector.config) | ids
    config = hf.AutoConfig.for_model(**fields)
    return _processor(config, projector.image_processor, tokenizer), config


def _processor(config: Any, images: dict[str, Any], tokenizer: Any) -> hf.ProcessorMixin:
    if config.model_type == "idefics3":
        side = config.vision_config.image_size // config.vision_config.patch_size
        length = (side // config.scale_factor) ** 2
        return hf.Idefics3Processor(hf.Idefics3ImageProcessor(**images), tokenizer, length)
    if config.model_type == "gemma3":
        length = config.mm_tokens_per_image
        return hf.Gemma3Processor(hf.Gemma3ImageProcessor(**images), tokenizer, None, length)
    if config.model_type == "gemma4":
        audio, video = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4VideoProcessor()
        return hf.Gemma4Processor(audio, hf.Gemma4ImageProcessor(**images), tokenizer, video)
    video = hf.Qwen3VLVideoProcessor()
    return hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessor(**images), tokenizer, video)


def read_weights(projector: Projector) -> dict[str, torch.Tensor]:
    """By transformers' names, with what llama.cpp's converter did to them undone."""
    stored = {name: _read(info) for name, info in read_header(projector.path).tensors.items()}
    patches = stored["v.patch_embd.weight"]
    if (second_frame := stored.pop("v.patch_embd.weight.1", None)) is not None:
        stored["v.patch_embd.weight"] = torch.stack([patches, second_frame], dim=2)
    if projector.config["model_type"] == "gemma4":
        stored = {name: _for_gemma4(name, weight) for name, weight in stored.items()}
    if projector.config["model_type"] == "gemma3":
        stored["mm.soft_emb_norm.weight"] -= 1
    return {f"model.{projector.names[name]}": weight for name, weight in stored.items()}


def _for_gemma4(name: str, weight: torch.Tensor) -> torch.Tensor:
    if name == "v.patch_embd.weight":
        return weight.permute(0, 2, 3, 1).flatten(1)
    if name.endswith("conv_dw.weight"):
        return weight.unsqueeze(1)
    if name.endswith("per_dim_scale.weight"):
        return weight.expm1().log()  # It is stored after its softplus.
    return weight.squeeze() if name.endswith(BOUNDS) else weight


def _read(info: TensorInfo) -> torch.Tensor:
    data = np.fromfile(info.path, np.uint8, info.nbytes, offset=info.offset)
    values = gguf.dequantize(
        data.reshape(*info.shape[:-1], -1), gguf.GGMLQuantizationType[info.type]
    )
    return torch.from_numpy(values)
