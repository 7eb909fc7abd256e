"""The slow steps of a load. Their imports happen on threads too, so that Health keeps answering."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from ...backends import SCRIPTED
from ...backends.process.supervisor import SupervisedEngine
from ...common.config.schema import ModelConfig, ModelSpec
from ...common.engine import Engine
from ..encoder.destinations import Allowlist

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

T = TypeVar("T")


def read_config(spec: ModelSpec, engine: str, *, weights: bool) -> ModelConfig:
    """Resolve the model, and check the options that only a service understands. It blocks."""
    from ...common.config.resolve import resolve

    config = resolve(spec, engine, weights=weights)
    Allowlist.parse(config.options.encoder_destinations)
    return config


async def resolve_config(spec: ModelSpec, engine: str) -> ModelConfig:
    return await _in_own_thread(lambda: read_config(spec, engine, weights=engine != SCRIPTED))


async def load_model(config: ModelConfig) -> "Model":
    """Load the tokenizer here while the child loads the weights."""
    starting = asyncio.create_task(SupervisedEngine.start(config))
    try:
        bind = await _in_own_thread(lambda: _load_text_side(config))
        return bind(await asyncio.shield(starting))
    except BaseException:
        starting.cancel()
        (engine,) = await asyncio.gather(starting, return_exceptions=True)
        if isinstance(engine, Engine):
            await engine.close()
        raise


def _load_text_side(config: ModelConfig) -> Callable[[Engine], "Model"]:
    from ...common.pipeline.codec import Codec
    from ...common.pipeline.model import Model

    codec = Codec.load(config)
    return lambda engine: Model(config, codec, engine)


def _in_own_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """A download cannot be interrupted, so an abandoned one must not hold a pool's worker."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return asyncio.wrap_future(future)
