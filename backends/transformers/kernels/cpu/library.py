"""Finds the compiled kernels that suit this CPU, and calls them on numpy arrays."""

import platform
import threading
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import abi
from .abi import Format

Array = NDArray[Any]

VARIANTS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon_dot", "neon")
"""The instruction sets that setup.py builds for, best first."""
FLOAT_FORMATS = {"float32": Format.F32, "float16": Format.F16, "uint16": Format.BF16}
"""By numpy dtype. numpy has no bfloat16, so an array of uint16 holds its bits."""


class Unavailable(Exception):
    """Why the kernels cannot serve. The message completes "... runs on torch, because"."""


@dataclass(frozen=True)
class Matrix:
    """A linear layer. `weights` is a contiguous float matrix, or the bytes of a quantized one."""

    weights: Array
    shape: tuple[int, int]
    format: Format
    bias: Array | None = None
    input_scale: Array | None = None
    energy: Array | None = None

    @classmethod
    def of_floats(cls, weights: Array, bias: Array | None = None) -> "Matrix":
        rows, columns = weights.shape
        return cls(weights, (rows, columns), FLOAT_FORMATS[weights.dtype.name], bias)

    @cached_property
    def struct(self) -> abi.Matrix:
        arrays = self.weights, self.bias, self.input_scale, self.energy
        return abi.Matrix(*map(address, arrays), *self.shape, self.format)


def address(array: Array | None) -> int | None:
    return None if array is None else array.ctypes.data


def widen(array: Array) -> Array:
    """A float32 copy of an array of any of the float formats."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


def library_path(variant: str) -> Path:
    return Path(__file__).with_name(f"lib{variant}.so")


def supported_variants() -> list[str]:
    built = [name for name in VARIANTS if library_path(name).is_file()]
    if not built:
        raise Unavailable(
            f"this installation has no compiled kernels for {platform.machine()}; on x86-64 or "
            "ARM64, install a C compiler and then install Enginebay again"
        )
    try:
        found = [name for name in built if abi.open_library(str(library_path(name))).is_supported()]
    except OSError as error:
        raise Unavailable(f"the compiled kernels do not load ({error}); reinstall") from None
    if not found:
        raise Unavailable("the compiled kernels need a CPU with AVX2 or NEON")
    return found


class Kernels:
    """One variant of the library, with its threads. They sleep when there is no work.

    `fork` is the address of OpenMP's `GOMP_parallel`, to run on its threads instead.
    """

    def __init__(self, variant: str, num_threads: int, fork: int | None = None) -> None:
        self.variant = variant
        self.num_threads = num_threads
        self._library = abi.open_library(str(library_path(variant)))
        self._pool = self._library.pool_create(num_threads, fork)
        self._lock = threading.Lock()
        _check(self._pool)
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, self._library.pool_destroy, self._pool).atexit = False

    def step(self, model: abi.Model, batch: abi.Batch) -> None:
        with self._lock:
            _check(self._library.step(self._pool, model, batch))

    def linear(self, matrix: Matrix, rows: int, num_rows: int, output: int) -> None:
        """`rows` and `output` are the addresses of contiguous float32 arrays."""
        with self._lock:
            _check(self._library.linear(self._pool, matrix.struct, rows, num_rows, output))

    def quantized_size(self, source: Matrix, format: Format) -> int:
        return self._library.quantized_size(replace(source, format=format).struct)

    def quantize(self, source: Matrix, target: Matrix) -> None:
        """Fill `target.weights`. `source.energy`, if set, says which input channels matter most."""
        with self._lock:
            self._library.quantize(self._pool, source.struct, target.struct)


def _check(has_succeeded: object) -> None:
    if not has_succeeded:
        raise MemoryError("the CPU kernels cannot allocate memory")
