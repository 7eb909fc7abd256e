import functools
import tempfile

import pytest
import torch
from msgspec.structs import replace

from enginebay.backends import start_engine
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from tests.tiny_models import build_text_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny text model, built once."""

    @functools.cache
    def build(model_type="llama", dtype=torch.float32):
        return build_text_model(tmp_path_factory.mktemp(model_type), model_type, dtype=dtype)

    return build


@pytest.fixture
async def load(tmp_path):
    """Starts engines in this process, on the CPU, and closes them after the test."""
    engines = []

    async def start(model, adapters=(), **engine_args):
        engine_args = {"device": "cpu", "dtype": "float32"} | engine_args
        spec = ModelSpec(model=model, adapters=adapters, engine_args=engine_args)
        config = replace(resolve(spec, "transformers"), scratch_dir=tempfile.mkdtemp(dir=tmp_path))
        engines.append(await start_engine(config))
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()
