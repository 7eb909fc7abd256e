"""Converts the compiled step's weights to a narrower format, once, and keeps them in the cache."""

import logging
import mmap
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from ....common.cache import read_entry, write_entry
from ..kernels.cpu.abi import PAGE, Format
from ..kernels.cpu.decoder import Blueprint, Decoder, Projection, Span, Weights
from ..kernels.cpu.library import Array, Kernels, Matrix, widen

log = logging.getLogger(__name__)

ALIGNMENT = 64
CALIBRATION_TOKENS = 8 * PAGE
GROUP = 32
NUM_SAMPLE_ROWS = 64
ENERGY_FLOOR = 0.1
"""As a share of the median, so that a channel that was silent in calibration is not given up."""


def convert_weights(
    kernels: Kernels, blueprint: Blueprint, weights: Weights, format: Format, key: str
) -> Weights:
    layout = _Layout(kernels, weights.projections, format)

    def read_whole() -> mmap.mmap | None:
        entry = read_entry(key)
        return entry if entry and len(entry) == layout.num_bytes else None

    if (stored := read_whole()) is None:
        log.info("converting the weights to %s, which later loads will reuse", format.name.lower())
        stored = mmap.mmap(-1, layout.num_bytes, mmap.MAP_PRIVATE)
        is_quantized = format >= Format.INT8
        sources = _calibrate(kernels, blueprint, weights) if is_quantized else weights.projections
        for source, target in zip(sources, layout.view(stored), strict=True):
            _convert(kernels, source, target)
        write_entry(key, memoryview(stored))
        stored = read_whole() or stored  # The file's pages can be shared, and dropped.
    return replace(weights, projections=list(layout.view(stored)))


class _Layout:
    """Where each matrix and each input scale lies in the one block of converted weights."""

    def __init__(self, kernels: Kernels, sources: list[Projection], format: Format) -> None:
        self._kernels = kernels
        self._sources = sources
        # The head's error goes straight into the logits, so it keeps 8 bits, as in llama.cpp.
        self._formats = [format] * (len(sources) - 1) + [min(format, Format.INT8)]
        self.num_bytes = sum(_aligned(size) for sizes in self._sizes() for size in sizes)

    def view(self, block: mmap.mmap) -> Iterator[Projection]:
        offset = 0
        for source, format, sizes in zip(self._sources, self._formats, self._sizes(), strict=True):
            parts: list[Array] = []
            for size in sizes:
                parts.append(np.frombuffer(block, np.uint8, size, offset))
                offset += _aligned(size)
            scale = parts[0].view(np.float32) if format >= Format.INT8 else None
            yield tuple(
                Matrix(data, matrix.shape, format, matrix.bias, scale)
                for matrix, data in zip(source, parts[1:], strict=True)
            )

    def _sizes(self) -> Iterator[list[int]]:
        for source, format in zip(self._sources, self._formats, strict=True):
            yield [4 * source[0].shape[1], *(self._size(matrix, format) for matrix in source)]

    def _size(self, matrix: Matrix, format: Format) -> int:
        is_quantized = format >= Format.INT8
        return (
            self._kernels.quantized_size(matrix, format)
            if is_quantized
            else matrix.weights.size * 2
        )


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _calibrate(kernels: Kernels, blueprint: Blueprint, weights: Weights) -> list[Projection]:
    """The projections, with the energy that each of their input channels has on a trial prompt.

    A model's loud channels are much the same for any input, so random tokens reveal them, and
    favour no language or subject.
    """
    energies = [np.zeros(group[0].shape[1], np.float32) for group in weights.projections]
    projections = [
        tuple(replace(matrix, energy=energy) for matrix in group)
        for group, energy in zip(weights.projections, energies, strict=True)
    ]
    decoder = Decoder(
        kernels,
        blueprint,
        replace(weights, projections=projections),
        cache_format=Format.F32,
        num_blocks=1,
        block_size=CALIBRATION_TOKENS,
    )
    token_ids = random.Random(0).choices(range(decoder.vocab_size), k=CALIBRATION_TOKENS)
    span = Span(0, CALIBRATION_TOKENS, CALIBRATION_TOKENS, [0])
    decoder.step(decoder.embed(token_ids), [span], wants_logits=False)
    for energy in energies:
        energy[:] = np.nan_to_num(energy) / max(np.median(energy), 1e-12) + ENERGY_FLOOR
    return projections


def _convert(kernels: Kernels, sources: Projection, targets: Projection) -> None:
    if (input_scale := targets[0].input_scale) is not None:
        input_scale[:] = 1 / _channel_scales(sources)
    for source, target in zip(sources, targets, strict=True):
        if input_scale is not None:
            kernels.quantize(source, target)
        elif target.format == Format.F16:
            target.weights.view(np.float16)[:] = source.weights.ravel()
        else:
            bits = source.weights.ravel().view(np.uint32)
            target.weights.view(np.uint16)[:] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def _channel_scales(sources: Projection) -> Array:
    """What to multiply each input channel's weights by, and divide its activations by.

    Scaling a channel up rounds it more finely, but may coarsen the rest of its group. Candidates
    mix the channel's energy with the size of its weights, and a sample of rows picks the best.
    """
    energy = sources[0].energy
    assert energy is not None
    samples = [each.weights[:: max(each.shape[0] // NUM_SAMPLE_ROWS, 1)] for each in sources]
    sizes = np.abs(np.concatenate([widen(rows) for rows in samples]))
    power = (sizes**2).mean(axis=0)
    power = power / max(power.mean(), 1e-30) + 0.01
    groups = np.arange(0, len(energy), GROUP)

    def error(scales: Array) -> float:
        steps = np.maximum.reduceat(sizes * scales, groups, axis=1)
        return float(((steps**2).sum(axis=0) * np.add.reduceat(energy / scales**2, groups)).sum())

    exponents = product((0, 0.125, 0.25), (0, -0.25, -0.5))
    return min((energy**loud * power**large for loud, large in exponents), key=error)
