"""Reduces a text's hidden states to one embedding, as the checkpoint's pipeline asks."""

from collections.abc import Callable

import torch

from ...common.config.schema import Pooling

REDUCERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "mean": lambda states: states.mean(dim=0),
    "max": lambda states: states.amax(dim=0),
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}


def pool_states(states: torch.Tensor, pooling: Pooling) -> torch.Tensor:
    """From [tokens, dim] to [dim]."""
    vector = REDUCERS[pooling.mode](states)
    return torch.nn.functional.normalize(vector, dim=0) if pooling.normalize else vector
