"""One folder for each engine. An engine is imported only when it is started."""

import importlib

from ..common.config.engines import ENGINE_TABLE
from ..common.config.schema import ModelConfig
from ..common.engine import Engine
from ..common.errors import LoadError
from .shared.versions import describe_mismatch

ENGINES = tuple(ENGINE_TABLE)
SCRIPTED = "scripted"


async def start_engine(config: ModelConfig) -> Engine:
    """Load the model in this process, through `start` in the engine's `engine.py`. It blocks."""
    try:
        module = importlib.import_module(f".{config.engine}.engine", __name__)
        return await module.start(config)
    except ImportError as error:
        raise LoadError(describe_mismatch(config.engine, error)) from error
