"""A checkpoint's tensor, which is read only when its numbers are needed."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import accumulate, pairwise
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Unavailable(Exception):
    """Why the kernels cannot serve. The message completes "... runs on torch, because"."""


class Format(IntEnum):
    """ggml's types, by its numbers, as in the kernels' interface.h."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ4_NL = 20
    IQ4_XS = 23
    I8 = 24
    """Plain bytes, which no matrix has."""
    BF16 = 30
    MXFP4 = 39
    BF16_DOT = 100
    """Stored as BF16, and multiplied by inputs that are rounded to it too."""


FLOAT_DTYPES = {
    Format.F32: np.dtype(np.float32),
    Format.F16: np.dtype(np.float16),
    Format.BF16: np.dtype(np.uint16),
}
"""numpy has no bfloat16, so uint16 holds its bits. ml_dtypes takes half a second to import."""


def narrow(floats: Array, format: Format) -> Array:
    """Round float32s to the nearest in a float format."""
    if format != Format.BF16:
        return floats.astype(FLOAT_DTYPES[format])
    bits = floats.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    format: Format
    read: Callable[[], Array]
    """The floats or, if it is quantized, bytes: the last axis then has a row of ggml's blocks."""
    file: mmap.mmap | None = None
    """The mapping that it is read from."""
    columns: Array | None = None
    """For each stored column, which one of the tensor it is, if they are out of order."""

    @classmethod
    def of(cls, name: str, floats: Array, file: mmap.mmap | None = None) -> "Tensor":
        (format,) = (each for each, dtype in FLOAT_DTYPES.items() if dtype == floats.dtype)
        return cls(name, floats.shape, format, lambda: floats, file)

    def __getitem__(self, index: int | slice | Array) -> "Tensor":
        """Along the first axis: an expert, some rows, or rows in another order."""
        name = self.name if isinstance(index, np.ndarray) else f"{self.name}[{index}]"
        shape = np.empty((self.shape[0], 0))[index].shape[:-1] + self.shape[1:]
        return replace(self, name=name, shape=shape, read=lambda: self.read()[index])

    def split(self, sizes: list[int]) -> list["Tensor"]:
        if sum(sizes) != self.shape[0]:
            raise self.misshapen()
        return [self[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]

    def transposed(self) -> "Tensor":
        """With its last two axes swapped. Blocks cannot be, so a quantized one is widened."""
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        read, format = (self.read, self.format) if self.is_float else (self.floats, Format.F32)
        return Tensor(f"{self.name}.T", shape, format, lambda: read().swapaxes(-1, -2), self.file)

    @property
    def is_float(self) -> bool:
        return self.format in FLOAT_DTYPES

    def floats(self, rows: Array | EllipsisType = ...) -> Array:
        """A float32 copy, of these rows."""
        stored = self.read()[rows]
        if self.format == Format.BF16:
            stored = stored.astype(np.uint32)
            stored = np.left_shift(stored, 16, out=stored).view(np.float32)
        elif self.is_float:
            stored = stored.astype(np.float32)
        else:
            from gguf import GGMLQuantizationType, dequantize

            stored = dequantize(stored, GGMLQuantizationType(self.format))
        return stored if self.columns is None else stored[..., np.argsort(self.columns)]

    def misshapen(self) -> Unavailable:
        return Unavailable(f"{self.name} has the unexpected shape {list(self.shape)}")
