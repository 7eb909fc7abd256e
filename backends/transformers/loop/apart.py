"""Slow work for one request, kept off both the event loop and the step thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from cachetools import LRUCache

from ....common.lanes import run_to_its_end
from ..batch.media import Encoding, MediaEncoder, MediaItem

T = TypeVar("T")
ENCODINGS_BYTES = 256 << 20


async def on_fresh_thread(function: Callable[..., T], *args: Any) -> T:
    """Run torch code on a thread that ends with it. A cancel reaches it through `check_cancelled`.

    A thread keeps its OpenMP workers for life. While there are more of them than cores, the step
    thread's own sleep between operations instead of spinning, and every product waits for them.
    """
    executor = ThreadPoolExecutor(1)
    try:
        return await run_to_its_end(function, *args, lane=executor)
    finally:
        executor.shutdown(wait=False)


class Encodings:
    """Encodes media one item at a time, in the order of asking, and keeps the latest results."""

    def __init__(self, encoder: MediaEncoder) -> None:
        self._encoder = encoder
        self._turn = asyncio.Lock()
        self._cache = LRUCache[object, Encoding](ENCODINGS_BYTES, lambda each: each.nbytes)

    async def fill(self, item: MediaItem, adapter: str | None) -> None:
        key = adapter, item.key
        if self._find(item, key):
            return
        async with self._turn:
            if not self._find(item, key):  # The request ahead may have had the same item.
                item.encoded = await on_fresh_thread(self._encoder.encode, item, adapter)
                if item.encoded.nbytes <= ENCODINGS_BYTES:
                    self._cache[key] = item.encoded

    def _find(self, item: MediaItem, key: object) -> bool:
        item.encoded = self._cache.get(key, item.encoded)
        return item.encoded is not None
