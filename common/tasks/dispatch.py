"""Admits a task's request, and calls the engine for it with bounded concurrency."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import TypeVar

import numpy as np

from ..engine import Feature, PoolRequest
from ..engine.tensor import Tensor
from ..errors import EngineError
from ..pipeline.metrics import RequestRecord
from ..pipeline.model import Model

T = TypeVar("T")
R = TypeVar("R")

# Enough to fill an engine's batches, and few enough that other callers never queue far behind.
MAX_IN_FLIGHT = 32


def admit(model: Model, kind: str, feature: Feature) -> AbstractContextManager[RequestRecord]:
    model.validator.require(feature)
    return model.admit(secrets.token_hex(8), kind)


async def pool(model: Model, request: PoolRequest) -> Tensor:
    model.tokenizer.check_embedded(request.token_ids, model.info.vocab_size)
    result = await model.engine.pool(request)
    if not np.isfinite(result.to_numpy()).all():
        raise EngineError(
            f"the model's output is not finite in {model.info.dtype}; set dtype to float32"
        )
    return result


async def map_bounded(call: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """`call` on each item, some at a time, with results in order. An error ends them all."""
    if len(items) == 1:
        return [await call(items[0])]
    pending = enumerate(items)
    results: dict[int, R] = {}

    async def work(entry: tuple[int, T] | None) -> None:
        while entry is not None:
            results[entry[0]] = await call(entry[1])
            entry = next(pending, None)

    workers = [asyncio.create_task(work(entry)) for entry in islice(pending, MAX_IN_FLIGHT)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return [results[index] for index in range(len(results))]
