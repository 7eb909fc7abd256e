"""Gathers concurrent pooling requests into batches."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import accumulate, islice

from ....common.engine import PoolRequest
from ....common.engine.tensor import Tensor
from ....common.errors import EngineError
from ..batch.pooler import FatalError, Pooler

log = logging.getLogger(__name__)

MAX_PADDING_SHARE = 0.25
# A pass has a fixed cost, about that of this many tokens, so this much padding is always worth it.
FREE_PADDING = 32


def choose_unpadded(lengths: Sequence[int], max_tokens: int, max_rows: int) -> list[int]:
    """The oldest requests that fit."""
    totals = enumerate(accumulate(islice(lengths, max_rows)))
    return [index for index, total in totals if not index or total <= max_tokens]


def choose_padded(lengths: Sequence[int], max_tokens: int, max_rows: int) -> list[int]:
    """Batch the oldest request, so that none starves, with those nearest to it in length."""
    nearest = sorted(range(1, len(lengths)), key=lambda index: abs(lengths[index] - lengths[0]))
    chosen, width, num_real = [0], lengths[0], lengths[0]
    for index in nearest[: max_rows - 1]:
        width, num_real = max(width, lengths[index]), num_real + lengths[index]
        size = width * (len(chosen) + 1)
        if size > max_tokens or size - num_real > max(size * MAX_PADDING_SHARE, FREE_PADDING):
            break
        chosen.append(index)
    return chosen


class Batcher:
    """Batches the requests that arrive during one forward pass. It never waits for more."""

    def __init__(self, model: Pooler, worker: Executor) -> None:
        self._forward = model.forward
        self._choose = choose_padded if model.runtime == "padded" else choose_unpadded
        self._worker = worker
        self._limits = model.max_tokens, model.max_rows
        self._waiting: dict[asyncio.Future[Tensor], PoolRequest] = {}
        self._has_work = asyncio.Event()

    async def submit(self, request: PoolRequest) -> Tensor:
        answer: asyncio.Future[Tensor] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = request
        self._has_work.set()
        try:
            return await answer
        finally:
            self._waiting.pop(answer, None)

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            answers = [answer for answer in self._waiting if not answer.done()]
            if not answers:
                self._has_work.clear()
                continue
            lengths = [len(self._waiting[answer].token_ids) for answer in answers]
            await self._answer([answers[index] for index in self._choose(lengths, *self._limits)])

    def fail_all(self, error: Exception) -> None:
        for answer in self._waiting:
            if not answer.done():
                answer.set_exception(error)

    async def _answer(self, answers: list[asyncio.Future[Tensor]]) -> None:
        requests = [self._waiting[answer] for answer in answers]
        loop = asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(self._worker, self._forward, requests)
        except FatalError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        else:
            for answer, result in zip(answers, results, strict=True):
                if not answer.done():
                    answer.set_result(result)
            return
        log.error("a batch of %d failed: %s", len(answers), cause)
        for answer in (answer for answer in answers if not answer.done()):
            if len(answers) > 1:  # One request, or their size together, may be to blame.
                await self._answer([answer])
            else:
                answer.set_exception(EngineError(f"the model failed on this input: {cause}"))
