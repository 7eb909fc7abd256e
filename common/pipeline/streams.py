"""Several async streams as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


async def interleave(
    streams: Sequence[AsyncGenerator[T, None]], width: int
) -> AsyncGenerator[T, None]:
    """Items as they come, from `width` streams at a time.

    Each stream runs one item ahead at most, and an error ends them all.
    """
    unstarted = iter(streams)
    pending = {asyncio.ensure_future(anext(s, None)): s for s in islice(unstarted, width)}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                stream = pending.pop(task)
                if (item := task.result()) is not None:
                    pending[asyncio.ensure_future(anext(stream, None))] = stream
                    yield item
                elif stream := next(unstarted, None):
                    pending[asyncio.ensure_future(anext(stream, None))] = stream
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
