"""Recurrent layers in a batch: Mamba, gated DeltaNet and short convolutions.

transformers gives them all one interface: a mixer reads and updates the tensors of a
`LinearAttentionLayer`. So each mixer keeps its own code, and is handed a layer that holds the
states of this step's sequences. Decoding sequences go through it together, and prompts one by one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

FIELDS = ("conv_states", "recurrent_states")

StateSpec = dict[tuple[str, int], Tensor]
"""One sequence's tensors in one layer, by the field of `LinearAttentionLayer` and their index."""


def describe_state(layer: Any) -> StateSpec:
    """The shapes and dtypes in a layer of a cache that one sequence has been through."""
    return {
        (name, index): state[0].to("meta")
        for name in FIELDS
        for index, state in getattr(layer, name).items()
        if state is not None
    }


@dataclass(frozen=True, slots=True)
class StateGroup:
    """Adjacent chunks of one length, with the slot that each reads and the slot that it writes."""

    num_tokens: int
    sources: Tensor
    targets: Tensor


class StateCache:
    def __init__(self, specs: dict[int, StateSpec], num_slots: int, device: torch.device) -> None:
        """`specs` are by layer index."""
        self.empty_slot = num_slots
        """Holds zeros: the state before a sequence's first token."""
        self.spare_slot = num_slots + 1
        """Where a CUDA graph's padding rows write."""
        self._layers = {
            layer_index: {
                name: like.new_empty(num_slots + 2, *like.shape, device=device)
                for name, like in spec.items()
            }
            for layer_index, spec in specs.items()
        }
        for tensors in self._layers.values():
            for slots in tensors.values():
                slots[self.empty_slot] = 0

    def mix(
        self, mixer: Callable[..., Tensor], layer_index: int, x: Tensor, groups: list[StateGroup]
    ) -> Tensor:
        """Run a mixer over a batch's one row of tokens."""
        tensors, outputs = self._layers[layer_index], []
        for group, part in zip(groups, x.split([g.num_tokens for g in groups], 1), strict=True):
            layer = _gather(tensors, group.sources)
            rows = part.reshape(len(group.sources), -1, x.shape[-1])
            output = mixer(rows, cache=Cache(layers=[layer] * (layer_index + 1)))
            outputs.append(output.reshape(1, group.num_tokens, -1))
            for (name, index), slots in tensors.items():
                slots.index_copy_(0, group.targets, getattr(layer, name)[index])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _gather(tensors: StateSpec, sources: Tensor) -> Any:
    layer: Any = LinearAttentionLayer(number_of_states=1 + max(index for _, index in tensors))
    for (name, index), slots in tensors.items():
        getattr(layer, name)[index] = slots.index_select(0, sources)
        getattr(layer, f"is_{name}_initialized")[index] = layer.has_previous_state[index] = True
        if name == "conv_states":
            layer.conv_kernel_size[index] = slots.shape[-1]
    return layer
