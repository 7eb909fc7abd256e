"""Turns linear layers into matrices, a few at a time, so that no load holds a copy of the model.

- Floats are multiplied where they lie, in the mapped checkpoint.
- Quantized tensors keep their numbers exactly, and are only repacked, in memory.
- Floats that are to be narrower are rounded once, and later loads map them from the disk cache.
"""

import contextlib
import hashlib
import math
import mmap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from ....common.cache import read_entry, write_entry
from .calibration import channel_scales, relative_energy
from .matrix import Matrix, Packer
from .module import Linear
from .tensor import FLOAT_DTYPES, Array, Format, Tensor, narrow

QUANTIZATIONS = {"int8": Format.Q8_0, "int4": Format.Q4_0}
ALIGNMENT = 64
INTERLEAVED = 32


@dataclass(slots=True)
class Store:
    packer: Packer
    format: Format | None = None
    """What floats are rounded to: Q8_0, Q4_0 or, for float32 alone, F16 or BF16."""
    key: str | None = None
    """A cache key of the checkpoint. Without one, nothing is cached."""
    calibrate: Callable[[], Mapping[str, Array]] = dict
    """The energy of the inputs of layers that are loaded together, by the first one's name."""
    rounds_inputs: bool = False
    """Whether bfloat16 weights are multiplied by inputs in bfloat16."""
    interleaves: bool = False
    """Whether float32 weights are copied to a layout that is faster for many rows."""
    num_bytes: Counter[Format] = field(default_factory=Counter)
    """Of the matrices that it has made, by their format."""
    num_stored: Counter[Format] = field(default_factory=Counter)
    """How many of their weights the checkpoint has in each format."""

    def load(self, layers: Sequence[Linear], *, min_bits: int = 4) -> list[Matrix]:
        """Matrices for layers that read one input. A `min_bits` of 16 leaves floats as they are."""
        tensors = [layer.weight for layer in layers]
        for each, bias in zip(tensors, (layer.bias for layer in layers), strict=True):
            if len(each.shape) != 2 or 0 in each.shape or each.format == Format.I8:
                raise each.misshapen()
            if bias and bias.shape != each.shape[:1]:
                raise bias.misshapen()
        format = Format.Q8_0 if self.format == Format.Q4_0 and min_bits > 4 else self.format
        rounded = [each for each in tensors if min_bits < 16 and _is_wider(each, format)]
        packed = [each for each in tensors if not each.is_float]
        made = dict(zip(packed, self._repack(packed), strict=True)) if packed else {}
        if rounded and format is not None:
            made |= zip(rounded, self._round(rounded, format), strict=True)
        if self.interleaves:
            plain = (each for each in tensors if each.format == Format.F32 and each not in made)
            made |= {each: _interleave(each) for each in plain}
        for file in {each.file for each in made if each.file}:
            file.madvise(mmap.MADV_DONTNEED)  # What was read will not be needed again.
        return [
            self._finish(each, made.get(each.weight) or _as_stored(each.weight)) for each in layers
        ]

    def _finish(self, layer: Linear, matrix: Matrix) -> Matrix:
        self.num_bytes[matrix.format] += matrix.weights.nbytes
        self.num_stored[layer.weight.format] += math.prod(matrix.shape)
        is_dot = self.rounds_inputs and matrix.format == Format.BF16
        bias = layer.bias and layer.bias.floats()
        return replace(matrix, bias=bias, format=Format.BF16_DOT if is_dot else matrix.format)

    def _repack(self, tensors: list[Tensor]) -> Iterator[Matrix]:
        sizes = [self.packer.packed_size(_shape(each), each.format) for each in tensors]
        for tensor, part in zip(tensors, _cut(_allocate(sizes), sizes), strict=True):
            matrix = Matrix(part, _shape(tensor), tensor.format)
            self.packer.repack(np.ascontiguousarray(tensor.read()), matrix)
            yield matrix

    def _round(self, tensors: list[Tensor], format: Format) -> list[Matrix]:
        """One entry of the cache holds the scale of their input, and then each matrix."""
        sizes = [
            4 * tensors[0].shape[1],
            *(self.packer.packed_size(_shape(t), format) for t in tensors),
        ]

        def view(block: mmap.mmap) -> list[Matrix]:
            first, *parts = _cut(block, sizes)
            scale = None if format in FLOAT_DTYPES else first.view(np.float32)
            pairs = zip(tensors, parts, strict=True)
            return [Matrix(part, _shape(each), format, input_scale=scale) for each, part in pairs]

        names = repr([(each.name, each.shape) for each in tensors]).encode()
        key = self.key and f"{self.key}-{format.name}-{hashlib.sha256(names).hexdigest()[:16]}"
        if not (block := key and read_entry(key)):
            self._fill(tensors, view(block := _allocate(sizes)))
            if key:
                write_entry(key, memoryview(block))
                block = read_entry(key) or block  # The file's pages can be shared, and dropped.
        return view(block)

    def _fill(self, tensors: list[Tensor], targets: list[Matrix]) -> None:
        energy = None
        if (scale := targets[0].input_scale) is not None:
            if (energy := self.calibrate().get(tensors[0].name)) is not None:
                energy = relative_energy(energy)
            scale[:] = 1 if energy is None else 1 / channel_scales(tensors, energy)
        for tensor, target in zip(tensors, targets, strict=True):
            if dtype := FLOAT_DTYPES.get(target.format):
                target.weights.view(dtype)[:] = narrow(tensor.read(), target.format).ravel()
            else:
                self.packer.quantize(_as_stored(tensor), energy, target)


def _is_wider(tensor: Tensor, format: Format | None) -> bool:
    if format is None:
        return False
    return tensor.format == Format.F32 if format in FLOAT_DTYPES else tensor.is_float


def _shape(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[0], tensor.shape[1]


def _as_stored(tensor: Tensor) -> Matrix:
    return Matrix(np.ascontiguousarray(tensor.read()), _shape(tensor), tensor.format)


def _interleave(tensor: Tensor) -> Matrix:
    rows = np.pad(tensor.read(), ((0, -tensor.shape[0] % INTERLEAVED), (0, 0)))
    weights = np.frombuffer(_allocate([rows.nbytes]), np.float32, rows.size)
    weights.reshape(-1, rows.shape[1], INTERLEAVED)[:] = rows.reshape(
        -1, INTERLEAVED, rows.shape[1]
    ).swapaxes(1, 2)
    return Matrix(weights, _shape(tensor), Format.F32, is_interleaved=True)


def _offsets(sizes: list[int]) -> list[int]:
    return list(accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0))


def _allocate(sizes: list[int]) -> mmap.mmap:
    """Zeros, in huge pages where there are any: those are quicker to fill and to read."""
    block = mmap.mmap(-1, _offsets(sizes)[-1], mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _cut(block: mmap.mmap, sizes: list[int]) -> list[Array]:
    pairs = zip(sizes, _offsets(sizes), strict=False)
    return [np.frombuffer(block, np.uint8, size, offset) for size, offset in pairs]
