"""Converts the compiled step's weights to a narrower format, once, and keeps them in the cache."""

import logging
import mmap
import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ....common.cache import read_entry, write_entry
from ..kernels.cpu.abi import PAGE, Format
from ..kernels.cpu.decoder import Blueprint, Decoder, Projection, Span, Weights
from ..kernels.cpu.library import Array, Kernels, Matrix

log = logging.getLogger(__name__)

ALIGNMENT = 64
CALIBRATION_TOKENS = 8 * PAGE
SCALE_EXPONENT = 0.25
"""Of a channel's energy. It shares the error evenly between large and small activations."""
ENERGY_FLOOR = 0.1
"""As a share of the median, so that a channel that was silent in calibration is not given up."""


def convert_weights(
    kernels: Kernels, blueprint: Blueprint, weights: Weights, format: Format, key: str
) -> Weights:
    layout = _Layout(kernels, weights.projections, format)
    stored = read_entry(key)
    if stored is None or len(stored) != layout.num_bytes:
        log.info("converting the weights to %s, which later loads will reuse", format.name.lower())
        stored = mmap.mmap(-1, layout.num_bytes, mmap.MAP_PRIVATE)
        is_quantized = format >= Format.INT8
        sources = _calibrate(kernels, blueprint, weights) if is_quantized else weights.projections
        for source, target in zip(sources, layout.view(stored), strict=True):
            _convert(kernels, source, target)
        write_entry(key, memoryview(stored))
        stored = read_entry(key) or stored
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
    for source, target in zip(sources, targets, strict=True):
        if target.input_scale is not None and source.energy is not None:
            target.input_scale[:] = source.energy**-SCALE_EXPONENT
            kernels.quantize(source, target)
        elif target.format == Format.F16:
            target.weights.view(np.float16)[:] = source.weights.ravel()
        else:
            bits = source.weights.ravel().view(np.uint32)
            target.weights.view(np.uint16)[:] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
