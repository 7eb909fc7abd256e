"""The steps of a load on torch that need no weights, for `doctor`."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedModel
from transformers.quantizers.auto import AutoHfQuantizer

from .....common.config.schema import ModelConfig
from ...loop.arguments import read_arguments
from ..model import load_model
from ..pooler import pooling_class
from ..stored.load import choose_kernels
from .decoder import generation_class


def build_without_weights(config: ModelConfig) -> None:
    generates = config.checkpoint.task == "generate"
    auto_class = generation_class(config) if generates else pooling_class(config)
    load_model(_WithoutWeights(auto_class), config)


def check_cpu_kernels(config: ModelConfig) -> None:
    choose_kernels(config, read_arguments(config))


@dataclass(frozen=True, slots=True)
class _WithoutWeights:
    """Wraps an auto class to build the model on the meta device, which takes no memory."""

    auto_class: Any

    def from_pretrained(
        self, path: str, *, device_map: Any, quantization_config: Any = None, **arguments: Any
    ) -> PreTrainedModel:
        del arguments["use_kernels"]
        trust = arguments["trust_remote_code"]
        hf_config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
        stored = getattr(hf_config, "quantization_config", None)
        if quantization_config or (stored and AutoHfQuantizer.supports_quant_method(stored)):
            wanted: Any = quantization_config or stored
            quantizer = AutoHfQuantizer.from_config(wanted, pre_quantized=bool(stored))
            quantizer.validate_environment(device_map=device_map, weights_only=True)
        with torch.device("meta"):
            return self.auto_class.from_config(hf_config, **arguments)
