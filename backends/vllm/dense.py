"""The dense layers that follow the pooling in a sentence-transformers pipeline.

vLLM has its own reader of these, which skips any layer that it cannot load and answers anyway.
"""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from ...common.config.schema import Checkpoint
from ...common.config.sentence_transformers import read_dense_layers


def load_dense_layers(checkpoint: Checkpoint) -> nn.Sequential:
    layers = nn.Sequential()
    if checkpoint.task == "embed" and checkpoint.pooling.other_modules:
        for layer in read_dense_layers(Path(checkpoint.path)):
            layers.extend([_load_linear(layer.folder), getattr(nn, layer.activation)()])
    return layers.eval().requires_grad_(False)


def _load_linear(folder: Path) -> nn.Linear:
    if (folder / "model.safetensors").is_file():
        weights = safetensors.torch.load_file(folder / "model.safetensors")
    else:
        weights = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    num_outputs, num_inputs = weights["linear.weight"].shape
    linear = nn.Linear(num_inputs, num_outputs, "linear.bias" in weights)
    nn.ModuleDict({"linear": linear}).load_state_dict(weights)
    return linear
