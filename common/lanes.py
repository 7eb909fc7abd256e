"""Threads for blocking work, with a queue for each kind, so that no kind can starve another.

The edge of each protocol calls `use_lane` once it knows what a request weighs. From then on,
`asyncio.to_thread` in that request's task runs in that lane.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from .errors import Interrupted

T = TypeVar("T")

_NUM_THREADS = max(2, (os.cpu_count() or 1) // 4)
HEAVY_TEXT = ThreadPoolExecutor(_NUM_THREADS, "heavy-text")
HEAVY_MEDIA = ThreadPoolExecutor(_NUM_THREADS, "heavy-media")

_lane: ContextVar[ThreadPoolExecutor | None] = ContextVar("lane", default=None)
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class LaneExecutor(ThreadPoolExecutor):
    """The event loop's default executor. Its own threads are the lane of ordinary requests."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        lane = _lane.get()
        return (lane or super()).submit(fn, *args, **kwargs)


def use_lane(lane: ThreadPoolExecutor | None) -> None:
    _lane.set(lane)


async def run_to_its_end(
    function: Callable[..., T], *args: Any, lane: ThreadPoolExecutor | None = None
) -> T:
    """Like `asyncio.to_thread`, but a cancel waits for the thread, which `check_cancelled` ends.

    The caller's reservation of memory therefore lasts as long as the thread uses that memory.
    """
    context, cancelled = copy_context(), threading.Event()
    context.run(_cancelled.set, cancelled)

    def run() -> T:
        check_cancelled()
        return function(*args)

    result = asyncio.get_running_loop().run_in_executor(lane, context.run, run)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.gather(result, return_exceptions=True)
        raise


def run_detached(function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    """For work that cannot be interrupted, such as a download. A cancel abandons its thread.

    In a pool, that thread would hold a worker and delay the process's exit.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="detached", daemon=True).start()
    return asyncio.wrap_future(future)


def check_cancelled() -> None:
    """For long loops on a thread: raises once the request that they work for is gone."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise Interrupted("the request was cancelled")
