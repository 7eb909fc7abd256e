"""Tiny Qwen-VL checkpoints that SGLang can load too, and a prefill server's end of the wire."""

import base64
import io
import pickle
from types import SimpleNamespace

import numpy as np
import torch
import transformers as hf
from PIL import Image

from tests import tiny_models

WIDTH = 128
TOWER = {"depth": 3, "num_heads": 2, "initializer_range": 0.2}
MERGED = {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": WIDTH}
FAMILIES = {
    # SGLang reads `in_chans`, which published checkpoints have and transformers does not write.
    "qwen2_vl": (hf.Qwen2VLProcessor, {"embed_dim": 64, "hidden_size": WIDTH, "in_chans": 3}),
    "qwen2_5_vl": (hf.Qwen2_5_VLProcessor, MERGED | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": (hf.Qwen3VLProcessor, MERGED | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_vl_moe": (hf.Qwen3VLProcessor, MERGED | {"deepstack_visual_indexes": [0]}),
}


def build_checkpoint(folder, family, *, is_blind=False):
    """A blind checkpoint is the same, but for a tower whose output is all zeros."""
    processor_class, vision = FAMILIES[family]
    is_third = family.startswith("qwen3")
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [12, 10, 10]}
    text = tiny_models.DECODER | {
        "hidden_size": WIDTH,
        "num_attention_heads": 2,
        "num_hidden_layers": 3,
        "initializer_range": 0.2,
        "rope_parameters": rope | ({"mrope_interleaved": True} if is_third else {}),
    }
    text |= {"head_dim": 64} if is_third else {}
    text |= tiny_models.EXPERTS | {"num_experts": 2} if family.endswith("moe") else {}
    tokenizer = tiny_models.build_tokenizer()
    config = hf.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=TOWER | vision,
        vision_start_token_id=tokenizer.vocab["<|vision_start|>"],
        vision_end_token_id=tokenizer.vocab["<|vision_end|>"],
        image_token_id=tokenizer.vocab["<|image_pad|>"],
        video_token_id=tokenizer.vocab["<|video_pad|>"],
    )
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.model.visual.named_parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # No bias stays zero, no norm one.
        if is_blind and "merger" in name:
            parameter.data.zero_()
    model.save_pretrained(folder)
    settings = {
        "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
        "patch_size": config.vision_config.patch_size,
    }
    video_class = hf.Qwen3VLVideoProcessor if is_third else hf.Qwen2VLVideoProcessor
    processor_class(
        image_processor=hf.Qwen2VLImageProcessor(**settings),
        video_processor=video_class(**settings),
        tokenizer=tokenizer,
        chat_template=tiny_models.CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return str(folder)


def picture(seed, width=96, height=64):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_uri(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


@torch.inference_mode()
def reference_rows(folder, images):
    """The rows that transformers' whole model feeds its language model, and the images' grids."""
    model = hf.AutoModelForImageTextToText.from_pretrained(folder)
    inputs = hf.AutoImageProcessor.from_pretrained(folder)(images=images, return_tensors="pt")
    output = model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    features = [output.pooler_output, *output.get("deepstack_features", ())]
    rows = torch.cat([torch.cat(list(parts)) for parts in features], dim=-1)
    return rows, inputs["image_grid_thw"].tolist()


class HeaderReader(pickle.Unpickler):
    """Knows the three names that a header may hold, and imports nothing."""

    def find_class(self, module, name):
        return {
            "sglang.srt.disaggregation.encoder.receiver.EmbeddingData": SimpleNamespace,
            "sglang.srt.multimodal.modality.Modality": {1: "image"}.get,
            "torch.float32": torch.float32,
        }[f"{module}.{name}"]


def read_message(frames):
    header = HeaderReader(io.BytesIO(frames[0])).load()
    if frames[1:]:
        flat = torch.frombuffer(bytearray(frames[1]), dtype=header.dtype)
        header.embedding = flat.reshape(header.shape)
    return header
