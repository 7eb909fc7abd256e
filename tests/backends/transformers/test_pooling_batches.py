import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginebay.backends.transformers.batch.pooler import FatalError
from enginebay.backends.transformers.loop.pool_batches import (
    Batcher,
    choose_padded,
    choose_unpadded,
)
from enginebay.common.engine import Feature, PoolRequest
from enginebay.common.errors import EngineError
from enginebay.common.tasks.dispatch import MAX_IN_FLIGHT, map_bounded

BAD, FATAL = 13, 66


@settings(derandomize=True)
@given(st.lists(st.integers(1, 600), min_size=1, max_size=40))
def test_a_batch_has_the_oldest_and_keeps_its_budget(lengths):
    chosen = choose_padded(lengths, 512, 8)
    size = len(chosen) * max(lengths[index] for index in chosen)
    assert chosen[0] == 0
    assert len(set(chosen)) == len(chosen) <= 8
    assert len(chosen) == 1 or size <= 512


def test_without_padding_the_oldest_go_first():
    assert choose_unpadded([10, 500, 12, 1], 512, 8) == [0, 1]
    assert choose_unpadded([600, 1], 512, 8) == [0]
    assert choose_unpadded([1] * 9, 512, 2) == [0, 1]


def test_like_lengths_go_together():
    assert choose_padded([10, 500, 12, 480, 9], 4096, 8) == [0, 4, 2]
    assert choose_padded([500, 10, 12, 480, 9], 4096, 8) == [0, 3]


class Bench:
    """A batcher whose first pass lasts until `release` is set. A request's result is its id."""

    runtime, max_tokens, max_rows = "padded", 100, 100

    def __init__(self, worker):
        self.batches, self.release = [], threading.Event()
        self.batcher = Batcher(self, worker)
        self.running = asyncio.create_task(self.batcher.run())

    def forward(self, requests):
        self.batches.append(ids := [request.token_ids[0] for request in requests])
        self.release.wait()
        if FATAL in ids:
            raise FatalError
        if BAD in ids:
            raise IndexError("out of range")
        return ids

    async def submit(self, *ids):
        requests = (PoolRequest(output=Feature.EMBED, token_ids=[id]) for id in ids)
        tasks = [asyncio.create_task(self.batcher.submit(request)) for request in requests]
        await asyncio.sleep(0)
        while not self.batches:
            await asyncio.sleep(0)
        return tasks


@pytest.fixture
async def bench():
    with ThreadPoolExecutor(1) as worker:
        yield (bench := Bench(worker))
        bench.release.set()
        bench.running.cancel()


async def test_arrivals_share_the_next_pass_and_the_cancelled_are_skipped(bench):
    (running,), (first, cancelled, last) = await bench.submit(1), await bench.submit(2, 3, 4)
    running.cancel()
    cancelled.cancel()
    bench.release.set()
    assert await asyncio.gather(first, last) == [2, 4]
    assert bench.batches == [[1], [2, 4]]


async def test_a_bad_request_fails_alone(bench):
    tasks = await bench.submit(1, BAD, 3)
    bench.release.set()
    first, error, last = await asyncio.gather(*tasks, return_exceptions=True)
    assert (first, type(error), last) == (1, EngineError, 3)
    assert await (await bench.submit(5))[0] == 5


async def test_a_fatal_error_ends_the_loop(bench):
    (task,) = await bench.submit(FATAL)
    bench.release.set()
    with pytest.raises(FatalError):
        await bench.running
    bench.batcher.fail_all(EngineError("dead"))
    with pytest.raises(EngineError, match="dead"):
        await task


async def test_a_task_bounds_its_calls_and_an_error_ends_them():
    open_calls, counts = set(), []

    async def double(number):
        open_calls.add(number)
        counts.append(len(open_calls))
        try:
            for _ in range(1 + number % 3):
                await asyncio.sleep(0)
            if number == 500:
                raise EngineError
            return 2 * number
        finally:
            open_calls.remove(number)

    assert await map_bounded(double, range(200)) == list(range(0, 400, 2))
    with pytest.raises(EngineError):
        await map_bounded(double, range(10**9))
    assert (max(counts), open_calls) == (MAX_IN_FLIGHT, set())
