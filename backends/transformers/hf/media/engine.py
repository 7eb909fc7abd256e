"""A Qwen-VL checkpoint's vision tower, without its language model."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, PreTrainedModel
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeVisionModel

from .....common.config.schema import ModelConfig
from .....common.engine import Engine, EngineInfo, Feature
from .....common.engine.vision import EncodeRequest, ImageEmbedding
from .....common.errors import InvalidRequest, LoadError
from ....shared.tensors import dtype_name, from_torch
from ..model import load_model
from .load import unread_weights_unlisted

log = logging.getLogger(__name__)

TOWERS: dict[str, type[PreTrainedModel]] = {
    "qwen2_vl": Qwen2VisionTransformerPretrainedModel,
    "qwen2_5_vl": Qwen2_5_VisionTransformerPretrainedModel,
    "qwen3_vl": Qwen3VLVisionModel,
    "qwen3_vl_moe": Qwen3VLMoeVisionModel,
}
TOWER_PREFIX = r"^(?:model\.)?visual\."
LANGUAGE_PREFIXES = ("model.", "language_model.", "lm_head.")


async def start(config: ModelConfig) -> Engine:
    model_type = config.checkpoint.hf_config.get("model_type")
    if model_type not in TOWERS:
        raise LoadError(
            f"the embedded encoder serves {', '.join(TOWERS)}, and {config.name} is {model_type}; "
            "use --engine sglang for the other families that SGLang can split"
        )
    if config.adapters:
        log.warning("ignoring the LoRA adapters: an encoder runs the base model's vision tower")
    thread = ThreadPoolExecutor(1, "vision")
    return await asyncio.wrap_future(thread.submit(VisionEncoder, config, thread))


class AutoVisionTower:
    """Loads as transformers' auto classes do, but reads only the tower's weights."""

    @staticmethod
    def from_pretrained(path: str, **arguments: Any) -> PreTrainedModel:
        config = AutoConfig.from_pretrained(path)
        with unread_weights_unlisted():
            tower, report = TOWERS[config.model_type].from_pretrained(  # pyright: ignore[reportGeneralTypeIssues]
                path,
                config=config.vision_config,
                key_mapping={TOWER_PREFIX: ""},
                output_loading_info=True,
                **arguments,
            )
        # Either would give wrong embeddings in silence. Quantization leaves scales, for one.
        unread = [key for key in report["unexpected_keys"] if not key.startswith(LANGUAGE_PREFIXES)]
        for problem, keys in (("lacks", report["missing_keys"]), ("has the unknown", unread)):
            if keys:
                raise LoadError(
                    f"the vision tower in {path} {problem} weight {min(keys)}; "
                    "use a checkpoint whose tower is whole and not quantized"
                )
        return tower


class VisionEncoder(Engine):
    def __init__(self, config: ModelConfig, thread: ThreadPoolExecutor) -> None:
        self._thread = thread
        self._tower: Any = load_model(AutoVisionTower, config)
        try:
            self._processor: Any = AutoImageProcessor.from_pretrained(config.checkpoint.path)
        except (OSError, ValueError) as error:
            raise LoadError(f"the processor of {config.name} cannot be loaded: {error}") from error
        self._processor_kwargs = config.settings.mm_processor_kwargs or {}
        text_config = AutoConfig.from_pretrained(config.checkpoint.path).get_text_config()
        self.info = EngineInfo(
            version=transformers.__version__,
            features=frozenset({Feature.ENCODE_IMAGES}),
            context_length=text_config.max_position_embeddings,
            vocab_size=text_config.vocab_size,
            hidden_size=text_config.hidden_size,
            device=str(self._tower.device),
            dtype=dtype_name(self._tower.dtype),
            memory={"weights": sum(weight.nbytes for weight in self._tower.parameters())},
        )

    async def encode_images(self, request: EncodeRequest) -> list[ImageEmbedding]:
        return await asyncio.wrap_future(self._thread.submit(self._encode, request))

    async def close(self) -> None:
        self._thread.shutdown(wait=False)

    @torch.inference_mode()
    def _encode(self, request: EncodeRequest) -> list[ImageEmbedding]:
        images = [Image.fromarray(image.to_numpy()) for image in request.images]
        try:
            inputs = self._processor(images=images, return_tensors="pt", **self._processor_kwargs)
        except ValueError as error:
            raise InvalidRequest(f"the model's processor refused the image: {error}") from error
        tower, grids = self._tower, inputs["image_grid_thw"]
        pixels = inputs["pixel_values"].to(tower.device, tower.dtype)
        output = tower(pixels, grid_thw=grids.to(tower.device))
        rows = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=-1)
        counts = (grids.prod(dim=-1) // tower.spatial_merge_size**2).tolist()
        return [
            ImageEmbedding(from_torch(part), grid)
            for part, grid in zip(rows.cpu().split(counts), grids.tolist(), strict=True)
        ]
