"""Reduces a text's hidden states to one embedding, as the checkpoint's pipeline asks."""

from collections.abc import Callable
from typing import Any

from ...common.config.schema import Pooling

Array = Any
"""A numpy array or a torch tensor. This module imports neither."""

REDUCERS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda states: states.mean(0),
    "max": lambda states: states[states.argmax(0), range(states.shape[1])],
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}


def pool_states(states: Array, pooling: Pooling) -> Array:
    """From [tokens, dim] to [dim]."""
    vector = REDUCERS[pooling.mode](states)
    return (
        vector / ((vector * vector).sum() ** 0.5).clip(min=1e-12) if pooling.normalize else vector
    )
