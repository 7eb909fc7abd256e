"""Makes glibc's allocator give freed memory back to the system. Other allocators need no help."""

import ctypes
import gc

from .limits import MIB

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


def keep_little_spare() -> None:
    """By default, each thread that has freed a large body keeps tens of megabytes for the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 2 * MIB)
        mallopt(M_TRIM_THRESHOLD, 4 * MIB)
        mallopt(M_ARENA_MAX, 2)  # Or each reload leaves its spare memory in one more arena.


def return_freed_memory() -> None:
    """A tokenizer is a million small blocks, which glibc keeps for the thread that made them."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
