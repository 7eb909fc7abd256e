"""What the first load's check finds is cached, but only if it is about the checkpoint."""

import contextlib
import errno
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from enginebay.backends.transformers.native.load import _find_description
from enginebay.backends.transformers.runtimes import verify_apart
from enginebay.backends.transformers.weights.tensor import Unavailable
from enginebay.common.errors import LoadError
from tests.tiny_models import build_text_model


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


async def test_a_read_error_costs_only_that_load_the_compiled_step(load, tmp_path, monkeypatch):
    folder, open_file = build_text_model(tmp_path), Path.open

    def fail(path, *args, **kwargs):
        if path.suffix == ".safetensors":
            raise OSError(errno.EIO, "Input/output error")
        return open_file(path, *args, **kwargs)

    with monkeypatch.context() as patch, contextlib.suppress(LoadError):
        patch.setattr(Path, "open", fail)
        assert (await load(folder)).info.runtime != "compiled"
    assert (await load(folder)).info.runtime == "compiled"
