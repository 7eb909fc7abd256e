"""A linear layer in the form that the kernels multiply, and the kernels that make that form."""

from dataclasses import dataclass
from typing import Protocol

from .tensor import Array, Format


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    weights: Array
    """Contiguous floats, or the bytes of a quantized matrix as the kernels' blocks.h has them."""
    shape: tuple[int, int]
    format: Format
    bias: Array | None = None
    input_scale: Array | None = None
    is_interleaved: bool = False


class Packer(Protocol):
    """The targets' weights are `packed_size` zeros."""

    def packed_size(self, shape: tuple[int, int], format: Format) -> int: ...

    def quantize(self, source: Matrix, energy: Array | None, target: Matrix) -> None: ...

    def repack(self, blocks: Array, target: Matrix) -> None: ...
