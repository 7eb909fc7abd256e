"""Mamba-2's mixer, which Granite-H and Nemotron-H have in most of their layers."""

import numpy as np

from ...weights.module import Module
from ..ops import Value, activate, clamp, convolve, linear, norm, scan


def mamba2(
    x: Value,
    w: Module,
    *,
    num_groups: int,
    state_size: int,
    step_limits: tuple[float, float],
    activation: str,
    eps: float,
) -> Value:
    weight, skip = w["norm"].floats().ravel(), w.floats("D").ravel()
    size, shared = len(weight), num_groups * state_size
    gate, mixed, step = linear(x, w["in_proj"].linear()).split([size, size + 2 * shared, len(skip)])
    mixed = activate(convolve(mixed, w["conv1d"].floats(), w.optional("conv1d.bias")), activation)
    values, keys, queries = mixed.split([size, shared, shared])
    step = clamp(activate(step + w.floats("dt_bias"), "softplus"), *step_limits)
    y = scan(queries, keys, values, decay(step, w), step, state_size)
    y = (y + values * skip.repeat(size // len(skip))) * activate(gate, "silu")
    y = norm(y, None, eps, head_size=size // num_groups) * weight
    return linear(y, w["out_proj"].linear())


def decay(step: Value, w: Module) -> Value:
    """How much of its state each head keeps, after a time step of this length."""
    return activate(step * -np.exp(w.floats("A_log")), "exp")
