"""Loads transformers' model around a mapped checkpoint, whose large weights it never reads."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig
from transformers.modeling_utils import load_state_dict

from .....common.config.weight_files import weight_files
from ...weights.safetensors import map_tensors
from ...weights.tensor import FLOAT_DTYPES, Format, Tensor
from .. import private
from ..media.towers import tower_parts
from . import experts
from .product import Stack
from .weight import placeholder

FORMATS = {torch.float32: Format.F32, torch.float16: Format.F16, torch.bfloat16: Format.BF16}
ABSORBED = "kv_b_proj.weight"
"""Latent attention multiplies by this weight in a way of its own."""
Sources = dict[str, dict[Tensor, private.Conversion]]
"""For each parameter, the checkpoint's tensors that it is made from."""


@dataclass(slots=True)
class MappedCheckpoint:
    """Wraps an auto class. The model has placeholders for what it records here, by parameter."""

    auto_class: Any
    keeps_float32: bool
    """Whether torch gets what is stored in float32, which it maps and multiplies as well."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    stacks: dict[str, list[Stack]] = field(default_factory=dict)

    def from_pretrained(self, path: str, *, trust_remote_code: bool, **arguments: Any) -> Any:
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        with torch.device("meta"):
            empty = self.auto_class.from_config(config, trust_remote_code=trust_remote_code)
        state, tensors = _read(Path(path))
        sources: Sources = defaultdict(dict)
        for name, conversion in private.conversions(empty, tensors).items():
            if not (self.keeps_float32 and tensors[name].format == Format.F32):
                sources[conversion.target][tensors[name]] = conversion
        self._choose(empty, sources)
        for name in (*self.weights, *self.stacks):
            for tensor in sources[name]:
                del state[tensor.name]
            state[name] = placeholder(empty.get_parameter(name).shape)
        if self.stacks:
            arguments["experts_implementation"] = experts.NAME
        return type(empty).from_pretrained(None, config=empty.config, state_dict=state, **arguments)

    def _choose(self, model: Any, sources: Sources) -> None:
        """The language model's matrices. Media towers run on a thread of their own, on torch."""
        has_towers = not model.config.is_encoder_decoder
        towers = tuple(f"{path}." for path in tower_parts(model)) if has_towers else ()
        stacks: dict[str, list[Stack] | None] = {}
        for path, module in model.named_modules():
            for each in experts.projections(module):
                name = f"{path}.{each}"
                stacks[name] = experts.read_stacks(module, each, sources[name])
            name = f"{path}.weight"
            is_matrix = isinstance(module, nn.Linear | nn.Embedding)
            if is_matrix and not (name.startswith(towers) or name.endswith(ABSORBED)):
                for tensor, conversion in sources[name].items():
                    if not conversion.operations and tensor.shape == module.weight.shape:
                        self.weights[name] = tensor
        # A model has one implementation for all of its experts.
        if all(stacks.values()):
            self.stacks = {name: each for name, each in stacks.items() if each}


def _read(folder: Path) -> tuple[dict[str, torch.Tensor], dict[str, Tensor]]:
    """Two mappings of the checkpoint: all of it for torch, and its floats for the store."""
    if not (files := weight_files(folder)):
        raise OSError(f"{folder} has no model.safetensors or pytorch_model.bin")
    state = {name: each for path in files for name, each in load_state_dict(path).items()}
    if files[0].suffix == ".safetensors":
        return state, {name: each for name, each in map_tensors(files).items() if each.is_float}
    floats = {name: each for name, each in state.items() if each.dtype in FORMATS and each.ndim > 1}
    return state, {name: _as_stored(name, each) for name, each in floats.items()}


def _as_stored(name: str, tensor: torch.Tensor) -> Tensor:
    data = tensor.detach().contiguous().view(torch.uint8).numpy()
    return Tensor.of(name, data.view(FLOAT_DTYPES[FORMATS[tensor.dtype]]))
