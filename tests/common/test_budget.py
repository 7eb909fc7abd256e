import asyncio
import threading

import pytest

from enginebay.common.budget import Share
from enginebay.common.errors import Overloaded
from enginebay.common.lanes import check_cancelled, run_to_its_end


class Holders:
    """Tasks that each hold a reservation until they are cancelled."""

    def __init__(self, share):
        self.share, self.tasks, self.granted = share, {}, {}

    async def add(self, name, *sizes):
        async def hold():
            async with self.share.reserve(*sizes) as self.granted[name]:
                await asyncio.Event().wait()

        self.tasks[name] = asyncio.create_task(hold())
        await self.settle()

    async def end(self, *names):
        for name in names:
            self.tasks[name].cancel()
        await self.settle()

    async def settle(self):
        for _ in range(5):
            await asyncio.sleep(0)


@pytest.fixture
async def holders():
    holders = Holders(Share("bodies", 1600, max_waiting=3))
    yield holders
    await holders.end(*holders.tasks)
    assert holders.share.num_bytes == 0


async def test_large_work_takes_turns_in_order_and_small_work_passes_it(holders):
    for name, size in (("a", 800), ("b", 10**6), ("c", 200), ("small", 100)):
        await holders.add(name, size)
    assert list(holders.granted) == ["a", "small"]
    await holders.end("a")
    assert list(holders.granted) == ["a", "small", "b"]
    holders.granted["b"].shrink(1000)
    await holders.settle()
    assert "c" in holders.granted


async def test_a_stream_of_small_work_cannot_starve_large_work(holders):
    for index in range(16):
        await holders.add(index, 100)
    await holders.add("large", 1200)
    await holders.add("late", 100)
    await holders.end(*range(12))
    assert "large" in holders.granted and "late" not in holders.granted


async def test_a_waiter_that_leaves_frees_its_place(holders):
    for name, size in (("a", 800), ("b", 800), ("c", 200)):
        await holders.add(name, size)
    await holders.end("b")
    assert list(holders.granted) == ["a", "c"]


@pytest.mark.parametrize(("queued_bytes", "num_waiting"), [(0, 3), (500, 2)])
async def test_the_queue_is_bounded_by_count_and_by_bytes(holders, queued_bytes, num_waiting):
    for index in range(1 + num_waiting):
        await holders.add(index, 1000, queued_bytes)
    with pytest.raises(Overloaded, match="max_memory_bytes"):
        async with holders.share.reserve(1000, queued_bytes):
            pass
    assert not any(task.done() for task in holders.tasks.values())


async def test_a_cancel_stops_the_thread_before_it_returns():
    started, stopped = threading.Event(), threading.Event()

    def work():
        started.set()
        try:
            while not stopped.wait(0.01):
                check_cancelled()
        finally:
            stopped.set()

    task = asyncio.create_task(run_to_its_end(work))
    await asyncio.to_thread(started.wait)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and stopped.is_set()
