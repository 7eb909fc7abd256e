"""The slow steps of a load. Their imports happen on threads too, so that Health keeps answering."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...backends import SCRIPTED
from ...backends.process.handle import EngineProcess
from ...backends.process.supervisor import SupervisedEngine
from ...common.config.destinations import Allowlist
from ...common.config.revision import Revision
from ...common.config.schema import ModelConfig, ModelSpec
from ...common.engine import Engine
from ...common.errors import FilesChanged
from ...common.lanes import run_detached
from .no_torch import allow_torch

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

STILL_SECONDS = 2.0


def read_config(spec: ModelSpec, engine: str, *, weights: bool) -> ModelConfig:
    """Resolve the model, and check the options that only a service understands. It blocks."""
    from ...common.config.resolve import resolve

    config = resolve(spec, engine, weights=weights)
    Allowlist.parse(config.options.encoder_destinations)
    return config


async def resolve_config(spec: ModelSpec, engine: str) -> tuple[ModelConfig, Revision]:
    return await run_detached(_read_revision, spec, engine)


async def load_model(config: ModelConfig, revision: Revision) -> "Model":
    """Load the tokenizer here while the child loads the weights."""
    starting = asyncio.create_task(EngineProcess.start(config))
    try:
        bind = await run_detached(_load_text_side, config)
        process = await asyncio.shield(starting)
        if path := revision.find_changed():
            raise FilesChanged(f"{path} changed during the load; load again once it is written")
        return bind(SupervisedEngine(config, revision, process))
    except BaseException:
        starting.cancel()
        (engine,) = await asyncio.gather(starting, return_exceptions=True)
        if isinstance(engine, Engine):
            await engine.close()
        raise


async def wait_until_still(revision: Revision) -> None:
    """Return once whoever is changing the model's files seems to have finished."""
    before, now = None, await asyncio.to_thread(revision.scan)
    while now != before:
        await asyncio.sleep(STILL_SECONDS)
        before, now = now, await asyncio.to_thread(revision.scan)


def _read_revision(spec: ModelSpec, engine: str) -> tuple[ModelConfig, Revision]:
    read = partial(read_config, spec, engine, weights=engine != SCRIPTED)
    started_at = time.time_ns()
    revision = Revision(config := read())
    # Only the config says which files to watch, so one of them may have changed after it was read.
    # The hub's new files are links, to blobs that never change.
    recent = [path for path, stamp in revision.stamps.items() if stamp.ctime >= started_at]
    return config if all(map(Path.is_symlink, recent)) else read(), revision


def _load_text_side(config: ModelConfig) -> Callable[[Engine], "Model"]:
    from ...common.pipeline.codec import Codec
    from ...common.pipeline.model import Model

    if config.settings.trust_remote_code:
        allow_torch()
    codec = Codec.load(config)
    return lambda engine: Model(config, codec, engine)
