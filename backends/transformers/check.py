"""The steps of the embedded engine's load that need no weights, for `doctor`."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedModel
from transformers.quantizers.auto import AutoHfQuantizer

from ...common.config.schema import ModelConfig
from .kernels.cpu.library import Unavailable
from .load.arguments import read_arguments
from .load.model import load_model, pick_device, pick_dtype
from .load.paths import compiled_variant
from .load.torch_path import choose_cpu_kernels, generation_class
from .pooling.model import pooling_class


def check_arguments(config: ModelConfig) -> None:
    read_arguments(config)


def check_model(config: ModelConfig) -> None:
    task = config.checkpoint.task
    if task == "encode_images":
        return
    auto_class = generation_class(config) if task == "generate" else pooling_class(config)
    load_model(_WithoutWeights(auto_class), config)
    if task == "generate":
        try:
            compiled_variant(config)
        except Unavailable:
            device = pick_device(config)
            choose_cpu_kernels(config, read_arguments(config), device, pick_dtype(config, device))


@dataclass(frozen=True, slots=True)
class _WithoutWeights:
    """Wraps an auto class to build the model on the meta device, which takes no memory."""

    auto_class: Any

    def from_pretrained(
        self, path: str, *, device_map: Any, quantization_config: Any = None, **arguments: Any
    ) -> PreTrainedModel:
        trust = arguments["trust_remote_code"]
        hf_config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
        stored = getattr(hf_config, "quantization_config", None)
        if quantization_config or (stored and AutoHfQuantizer.supports_quant_method(stored)):
            wanted: Any = quantization_config or stored
            quantizer = AutoHfQuantizer.from_config(wanted, pre_quantized=bool(stored))
            quantizer.validate_environment(device_map=device_map, weights_only=True)
        with torch.device("meta"):
            return self.auto_class.from_config(hf_config, **arguments)
