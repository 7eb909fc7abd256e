"""What the first load's check finds is cached, but only if it is about the checkpoint."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest

from enginebay.backends.transformers.native.load import _find_description
from enginebay.backends.transformers.runtimes import verify_apart
from enginebay.backends.transformers.weights.tensor import Unavailable


def test_a_check_that_crashed_is_run_again_and_a_verdict_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "false")
    kernels = SimpleNamespace(variant="avx2", num_threads=1)
    crash = partial(verify_apart, tmp_path, kernels, "generate")
    with pytest.raises(Unavailable, match="checking the compiled step failed"):
        _find_description("key", crash)
    for check in (lambda: "other logits", crash):
        with pytest.raises(Unavailable, match="other logits"):
            _find_description("key", check)
