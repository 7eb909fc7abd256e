"""One folder for each engine. An engine is imported only when it is started."""

import importlib
import logging
import os

from ..common.config.engines import ENGINE_TABLE
from ..common.config.schema import ModelConfig
from ..common.engine import Engine
from ..common.errors import LoadError
from .shared.edited_checkpoint import stage_checkpoint
from .shared.versions import describe_mismatch

log = logging.getLogger(__name__)

ENGINES = tuple(ENGINE_TABLE)
SCRIPTED = "scripted"


async def start_engine(config: ModelConfig) -> Engine:
    """Load the model in this process, through `start` in the engine's `engine.py`. It blocks."""
    # transformers would otherwise fetch kernels from the hub and run them, under every engine.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    try:
        engine = await _import_and_start(config)
    except LoadError as error:
        if problem := _gpu_problem(config):
            raise LoadError(f"{error} (also, {problem})") from error
        raise
    if engine.info.device == "cpu" and (problem := _gpu_problem(config)):
        log.warning("running on the CPU, as %s", problem)
    return engine


async def _import_and_start(config: ModelConfig) -> Engine:
    try:
        module = importlib.import_module(f".{config.engine}.engine", __name__)
        return await module.start(stage_checkpoint(config))
    except ImportError as error:
        raise LoadError(describe_mismatch(config.engine, error)) from error


def _gpu_problem(config: ModelConfig) -> str | None:
    """Call it only after the start: asking CUDA first would break the workers that engines fork."""
    from .shared.gpu import explain_unusable_gpu

    wants_cpu = "cpu" in (config.engine_args.get("device"), config.settings.main_gpu)
    return None if wants_cpu or config.engine == SCRIPTED else explain_unusable_gpu(config.engine)
