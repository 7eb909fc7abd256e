"""A mixture's experts on the store's matrices, through transformers' `ExpertsInterface`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from ...weights.tensor import Tensor
from ..private import Conversion
from .product import Stack

NAME = "enginebay"
MERGES = {"MergeModulelist", "Concatenate"}


def projections(module: Any) -> tuple[str, ...]:
    """The names of a module's stacked weights, if it is one of transformers' experts."""
    if not hasattr(module, "has_gate"):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def read_stacks(
    module: Any, field: str, sources: Mapping[Tensor, Conversion]
) -> list[Stack] | None:
    """Each expert's [outputs, inputs] matrix, or its gate's and then its up projection's.

    None if transformers would do more to the checkpoint's tensors than stack or transpose them.
    """
    count, *shape = getattr(module, field).shape
    operations = {name for each in sources.values() for name in each.operations}
    if operations and operations <= MERGES:
        parts: dict[int, list[Tensor]] = defaultdict(list)
        # Names differ only in the expert's number, so the shorter has the lower one.
        for tensor in sorted(sources, key=lambda each: (len(each.name), each.name)):
            parts[sources[tensor].part].append(tensor)
        stacks = [parts[part] for part in sorted(parts)]
    elif len(sources) == 1 and (not operations or operations == {"Transpose"}):
        (whole,) = sources
        if len(whole.shape) != 3 or (operations and shape[0] == shape[1]):
            return None
        if operations and list(whole.shape[1:]) != shape:
            whole = whole.transposed()
        stacks = [[whole[index] for index in range(whole.shape[0])]]
    else:
        return None
    each_shape = (shape[0] // len(stacks), shape[1])
    if any([each.shape for each in stack] != [each_shape] * count for stack in stacks):
        return None
    if module.is_transposed:
        return [[each.transposed() for each in stacks[0]]] if len(stacks) == 1 else None
    return [*stacks]


def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Its projections are `Product`s. The rows are sorted, so that each expert is read once."""
    experts, slots = top_k_index.flatten().sort()
    counts = experts.bincount(minlength=module.down_proj.num_experts).tolist()

    def project(field: str, x: torch.Tensor) -> torch.Tensor:
        y = getattr(module, field)(x, counts)
        return y.add_(getattr(module, f"{field}_bias")[experts]) if module.has_bias else y

    first, second = projections(module)
    x = project(first, hidden_states[slots // top_k_index.shape[-1]])
    x = project(second, module._apply_gate(x) if module.has_gate else module.act_fn(x))
    if module.has_post_expert_norm:
        x = module._apply_post_expert_norm(x, experts)
    x = x[slots.argsort()].view(*top_k_index.shape, -1)
    return x.mul_(top_k_weights[..., None]).sum(-2)


ExpertsInterface.register(NAME, _forward)
