"""Decides which input channels of a matrix are rounded more finely than the others.

A channel's energy is its mean share of the input's squared length. Errors in the weights of a loud
channel change the product most.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from .tensor import Array, Tensor

GROUP = 32
NUM_SAMPLE_MATRICES = 8
NUM_SAMPLE_ROWS = 64
ENERGY_FLOOR = 0.1
"""As a share of the median, so that a channel that was silent in calibration is not given up."""


def relative_energy(measured: Array) -> Array:
    return np.nan_to_num(measured) / max(np.median(measured), 1e-12) + ENERGY_FLOOR


def channel_scales(tensors: Sequence[Tensor], energy: Array) -> Array:
    """What to multiply each input channel's weights by, and divide its activations by.

    Scaling a channel up rounds it more finely, but may coarsen the rest of its group. Candidates
    mix the channel's energy with the size of its weights, and a sample of rows picks the best.
    """
    chosen = tensors[:: -(-len(tensors) // NUM_SAMPLE_MATRICES)]
    samples = [each[:: max(each.shape[0] // NUM_SAMPLE_ROWS, 1)].floats() for each in chosen]
    sizes = np.abs(np.concatenate(samples))
    power = (sizes**2).mean(axis=0)
    power = power / max(power.mean(), 1e-30) + 0.01
    groups = np.arange(0, len(energy), GROUP)

    def error(scales: Array) -> float:
        steps = np.maximum.reduceat(sizes * scales, groups, axis=1)
        return float(((steps**2).sum(axis=0) * np.add.reduceat(energy / scales**2, groups)).sum())

    exponents = product((0, 0.125, 0.25), (0, -0.25, -0.5))
    return min((energy**loud * power**large for loud, large in exponents), key=error)
