"""A tokenizer that is dropped, as at a reload, leaves nothing in the threads that used it."""

import ctypes
import gc
import random

import pytest

from enginebay.common.text.tokenizer import Tokenizer
from tests.checkpoints import SMOLLM, fetch


class MallocInfo(ctypes.Structure):
    _fields_ = (("others", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t * 3))


def bytes_in_use():
    """Resident memory would not show a leak that fills the heap's free space."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc")
    gc.collect()
    mallinfo.restype = MallocInfo
    return mallinfo().in_use[0]


def test_the_words_that_it_has_seen_go_with_it():
    draw, folder = random.Random(0), fetch(SMOLLM, weights=False)
    text = " ".join("".join(draw.choices("abcdefgh", k=7)) for _ in range(12_000))
    used = []
    for _ in range(5):
        Tokenizer.load(folder).encode(text)
        used.append(bytes_in_use())
    assert used[-1] - used[1] < 4e6
