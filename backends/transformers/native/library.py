"""Finds the compiled kernels that suit this CPU, and calls them on numpy arrays."""

import platform
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cffi

from ..weights.matrix import Matrix
from ..weights.tensor import Array, Format, Unavailable

VARIANTS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon_dot", "neon")
"""The instruction sets that setup.py builds for, best first."""

ffi: Any = cffi.FFI()
ffi.cdef((Path(__file__).parent / "csrc" / "interface.h").read_text())


def library_path(variant: str) -> Path:
    return Path(__file__).with_name(f"lib{variant}.so")


@cache
def _open(variant: str) -> Any:
    return ffi.dlopen(str(library_path(variant)))


def supported_variants() -> list[str]:
    built = [name for name in VARIANTS if library_path(name).is_file()]
    if not built:
        raise Unavailable(
            f"this installation has no compiled kernels for {platform.machine()}; on x86-64 or "
            "ARM64, install a C compiler and then install Enginebay again"
        )
    try:
        found = [name for name in built if _open(name).is_supported()]
    except OSError as error:
        raise Unavailable(f"the compiled kernels do not load ({error}); reinstall") from None
    if not found:
        raise Unavailable("the compiled kernels need a CPU with AVX2 or NEON")
    return found


def pointer(array: Array | int | None) -> Any:
    """To an array or an address. It does not keep the array alive."""
    return ffi.cast("void *", array or 0 if isinstance(array, int | None) else array.ctypes.data)


def c_matrices(matrices: Sequence[Matrix]) -> Any:
    fields = [
        (
            pointer(m.weights),
            pointer(m.bias),
            pointer(m.input_scale),
            *m.shape,
            m.format,
            m.is_interleaved,
        )
        for m in matrices
    ]
    return ffi.new("Matrix[]", fields)


class Kernels:
    """One variant of the library, with its threads. They sleep when there is no work.

    `fork` is the address of OpenMP's `GOMP_parallel`, to run on its threads instead.
    cffi releases the GIL for the length of each call.
    """

    def __init__(self, variant: str, num_threads: int, fork: int | None = None) -> None:
        self.variant = variant
        self.num_threads = num_threads
        self.library = _open(variant)
        self._pool = self.library.pool_create(num_threads, ffi.cast("Fork", fork or 0))
        self._lock = threading.Lock()
        _check(self._pool)
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, self.library.pool_destroy, self._pool).atexit = False

    def step(self, ops: Any, num_ops: int, batch: Any) -> None:
        _check(self._call(self.library.step, ops, num_ops, batch))

    def linear(self, matrix: Any, rows: int, num_rows: int, output: int) -> None:
        """`matrix` is from `c_matrices`. The addresses are of contiguous float32 arrays."""
        _check(self._call(self.library.linear, matrix, pointer(rows), num_rows, pointer(output)))

    def packed_size(self, shape: tuple[int, int], format: Format) -> int:
        matrix = ffi.new("Matrix *", (ffi.NULL, ffi.NULL, ffi.NULL, *shape, format))
        return self.library.packed_size(matrix)

    def quantize(self, source: Matrix, energy: Array | None, target: Matrix) -> None:
        both = c_matrices([source, target])
        self._call(self.library.quantize, both, pointer(energy), both + 1)

    def repack(self, blocks: Array, target: Matrix) -> None:
        matrix = c_matrices([target])
        if blocks.nbytes != self.library.blocks_size(matrix):
            raise Unavailable(f"a {target.format.name} tensor cannot be {list(target.shape)}")
        self._call(self.library.repack, pointer(blocks), matrix)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            return function(self._pool, *arguments)


def _check(has_succeeded: object) -> None:
    if not has_succeeded:
        raise MemoryError("the CPU kernels cannot allocate memory")
