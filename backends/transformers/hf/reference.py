"""transformers' own model in float32, over a mapped checkpoint, to check another runtime against.

Large weights are widened a piece at a time, when they are used, so it takes almost no memory.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ..weights.tensor import Tensor, Unavailable
from . import private

ROWS_AT_ONCE = 512


def build_reference(auto_class: Any, config: Any, tensors: Mapping[str, Tensor]) -> Any:
    """What the checkpoint lacks stays on the meta device."""
    with init_empty_weights():
        model = auto_class.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    expected, sources = model.eval().state_dict(), defaultdict[str, list[Tensor]](list)
    for name, (target, *_) in private.conversions(model, tensors).items():
        sources[target.removesuffix("_blocks").removesuffix("_scales")].append(tensors[name])
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        sources[target] = sources[target] or sources[source]
    for name, like in expected.items():
        if found := sorted(sources[name], key=lambda each: each.name):
            path, _, field = name.rpartition(".")
            _fill(model.get_submodule(path), field, like.shape, found)
    return model


def _fill(module: nn.Module, field: str, shape: torch.Size, sources: list[Tensor]) -> None:
    if len(shape) == 3 and field.endswith("_proj"):
        delattr(module, field)
        setattr(module, field, _Experts(sources))
    elif (tensor := sources[0]).shape != shape:
        raise Unavailable(f"{tensor.name} has the shape {list(tensor.shape)}, not {list(shape)}")
    elif isinstance(module, nn.Linear | nn.Embedding) and field == "weight":
        # Some models ask a weight for its device.
        module.weight = nn.Parameter(torch.zeros(()).expand(shape), requires_grad=False)
        module.forward = partial(
            _linear if isinstance(module, nn.Linear) else _embed, module, tensor
        )
    else:
        setattr(module, field, nn.Parameter(_widen(tensor), requires_grad=False))


def _linear(layer: Any, weight: Tensor, input: torch.Tensor) -> torch.Tensor:
    starts = range(0, weight.shape[0], ROWS_AT_ONCE)
    output = torch.cat([input @ _widen(weight[i : i + ROWS_AT_ONCE]).T for i in starts], dim=-1)
    return output if layer.bias is None else output + layer.bias


def _embed(layer: Any, table: Tensor, ids: torch.Tensor) -> torch.Tensor:
    rows = _widen(table[ids.ravel().numpy()]).view(*ids.shape, -1)
    return rows * getattr(layer, "embed_scale", 1)


@dataclass(frozen=True, slots=True)
class _Experts:
    """Stands in for the stacked weights of a layer's experts."""

    sources: list[Tensor]
    """One stack; an MXFP4 stack's blocks and scales; or each expert's own, the gate before up."""

    def __getitem__(self, expert: torch.Tensor) -> torch.Tensor:
        index, first = int(expert), self.sources[0]
        if first.name.endswith("_blocks"):
            packed = [torch.tensor(each[index : index + 1].read()) for each in self.sources]
            return convert_moe_packed_tensors(*packed, dtype=torch.float32)[0]
        if len(first.shape) == 3:
            return _widen(first[index])
        return torch.cat(
            [_widen(each) for each in self.sources if f"experts.{index}." in each.name]
        )


def _widen(tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(tensor.floats())
