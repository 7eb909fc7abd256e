import contextlib
import functools

import pytest
import torch

from enginebay.backends.transformers import runtimes
from enginebay.backends.transformers.native import load as native_load
from enginebay.backends.transformers.verify import verify
from tests.backends.transformers.helpers import running_engine
from tests.tiny_models import build_text_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny text model, built once."""

    @functools.cache
    def build(model_type="llama", dtype=torch.float32):
        return build_text_model(tmp_path_factory.mktemp(model_type), model_type, dtype=dtype)

    return build


@pytest.fixture
def on_torch(monkeypatch):
    """No family is the compiled step's, though torch may still use its kernels."""
    monkeypatch.setattr(native_load, "FAMILIES", {})


@pytest.fixture
async def load(request, monkeypatch):
    """Starts engines in this process, on `--device`, and closes them after the test."""
    # A process for each first load would import torch again. The servers' tests cover that.
    monkeypatch.setattr(runtimes, "verify_apart", verify)
    device = request.config.getoption("--device")
    async with contextlib.AsyncExitStack() as engines:

        async def start(model, adapters=(), **engine_args):
            engine_args = {"device": device, "dtype": "float32"} | engine_args
            return await engines.enter_async_context(running_engine(model, adapters, **engine_args))

        yield start
