"""One folder for each engine. An engine is imported only when it is started."""

import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..common.config.engines import ENGINE_TABLE
from ..common.config.schema import ModelConfig
from ..common.engine import Engine
from ..common.errors import LoadError
from .shared.edited_checkpoint import stage_checkpoint
from .shared.versions import describe_mismatch

log = logging.getLogger(__name__)

# numpy's BLAS threads would spin for a tenth of a second at import, though they never get work.
# The front process imports this module before numpy too.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")

ENGINES = tuple(ENGINE_TABLE)
SCRIPTED = "scripted"
WITH_RANKS = ("vllm", "sglang")


async def start_engine(config: ModelConfig) -> Engine:
    """Load the model in this process, through `start` in the engine's `engine.py`. It blocks."""
    try:
        engine = await (_start_on_node if config.engine in WITH_RANKS else _start)(config)
    except LoadError as error:
        if problem := _gpu_problem(config):
            raise LoadError(f"{error} (also, {problem})") from error
        raise
    if engine.info.device == "cpu" and (problem := _gpu_problem(config)):
        log.warning("running on the CPU, as %s", problem)
    return engine


async def _start_on_node(config: ModelConfig) -> Engine:
    from .shared import exits, nodes

    exits.start_tracker_outside()
    if (node := nodes.read_node(config)) is None:
        return await _start(config)
    if node.rank == 0:
        return await nodes.lead(config, node, _start)
    return await nodes.follow(config, node, _start_ranks)


async def _start(config: ModelConfig) -> Engine:
    with _importing(config, "engine") as module:
        return await module.start(stage_checkpoint(config))


def _start_ranks(config: ModelConfig) -> list[int]:
    """A later node's share of the model, as the ids of its processes."""
    with _importing(config, "follower") as module:
        return module.start_ranks(stage_checkpoint(config))


@contextmanager
def _importing(config: ModelConfig, name: str) -> Iterator[Any]:
    # transformers would otherwise fetch kernels from the hub and run them, under every engine.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    try:
        yield importlib.import_module(f".{config.engine}.{name}", __name__)
    except ImportError as error:
        raise LoadError(describe_mismatch(config.engine, error)) from error


def _gpu_problem(config: ModelConfig) -> str | None:
    """Call it only after the start: asking CUDA first would break the workers that engines fork."""
    from .shared.gpu import explain_unusable_gpu

    wants_cpu = "cpu" in (config.engine_args.get("device"), config.settings.main_gpu)
    return None if wants_cpu or config.engine == SCRIPTED else explain_unusable_gpu(config.engine)
