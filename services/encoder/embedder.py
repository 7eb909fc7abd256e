"""Turns images into embeddings, with a cache and with batching across requests."""

import asyncio
import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cachetools import LRUCache

from ...common.budget import Share
from ...common.config.schema import ModelConfig
from ...common.engine import Engine, Media
from ...common.engine.tensor import Tensor
from ...common.engine.vision import EncodeRequest, ImageEmbedding
from ...common.errors import EnginebayError, EngineError, InvalidRequest
from ...common.lanes import HEAVY_MEDIA, run_to_its_end
from ...common.media.decode import decode_media, estimate_cost
from ...common.media.inline import InlineMedia
from ...common.pipeline.admission import MEDIA_COPIES
from .images import read_item

log = logging.getLogger(__name__)

Outcome = ImageEmbedding | EnginebayError


@dataclass(slots=True)
class PendingImage:
    digest: bytes
    pixels: Tensor
    outcome: asyncio.Future[Outcome]
    num_waiting: int = 0


class Embedder:
    """Batches the images that arrive while the last batch runs. It never waits for more."""

    def __init__(self, config: ModelConfig, engine: Engine, memory: Share) -> None:
        self._memory = memory
        self._config = config
        self._engine = engine
        self._cache = LRUCache[bytes, ImageEmbedding](
            config.options.encoder_cache_bytes, getsizeof=lambda embedding: len(embedding.rows.data)
        )
        """By the hash of the image's file."""
        self._jobs: dict[bytes, PendingImage] = {}
        """The queued and running images, oldest first. Requests for the same image share one."""
        self._worker: asyncio.Task[None] | None = None

    async def embed(self, items: Sequence[str]) -> tuple[list[ImageEmbedding], int]:
        """Each item's embedding, and how many of all their rows came from the cache."""
        digests, files = await asyncio.to_thread(self._read, items)
        cached = {digest: hit for digest in files if (hit := self._cache.get(digest))}
        missing = {digest: file for digest, file in files.items() if digest not in cached}
        found = cached | await self._encode(missing) if missing else cached
        num_cached = sum(cached[digest].rows.shape[0] for digest in digests if digest in cached)
        return [found[digest] for digest in digests], num_cached

    def _read(self, items: Sequence[str]) -> tuple[list[bytes], dict[bytes, InlineMedia]]:
        digests, files = [], {}
        room = self._config.limits.max_media_bytes
        for index, item in enumerate(items):
            label = f"mm_items[{index}]"
            data = read_item(item, label, self._config, room)
            room -= len(data)
            digests.append(hashlib.sha256(data).digest())
            files.setdefault(digests[-1], InlineMedia("image", data, label))
        return digests, files

    async def _encode(self, files: Mapping[bytes, InlineMedia]) -> dict[bytes, ImageEmbedding]:
        items, limits = files.values(), self._config.limits
        cost = await asyncio.to_thread(estimate_cost, items, limits)
        kept = MEDIA_COPIES * cost.decoded
        async with self._memory.reserve(kept + cost.decoding) as reservation:
            lane = None if reservation.is_small else HEAVY_MEDIA
            decoded = await run_to_its_end(decode_media, items, limits, lane=lane)
            images = tuple(decoded.values())
            reservation.shrink(kept)
            return await self._encode_decoded(files, images)

    async def _encode_decoded(
        self, files: Mapping[bytes, InlineMedia], images: Sequence[Media]
    ) -> dict[bytes, ImageEmbedding]:
        jobs = [self._join(digest, image.data) for digest, image in zip(files, images, strict=True)]
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            found = {}
            for job in jobs:
                outcome = await asyncio.shield(job.outcome)
                if isinstance(outcome, EnginebayError):
                    raise type(outcome)(f"{files[job.digest].label}: {outcome}")
                found[job.digest] = outcome
            return found
        finally:
            for job in jobs:
                job.num_waiting -= 1

    def _join(self, digest: bytes, pixels: Tensor) -> PendingImage:
        job = self._jobs.get(digest) or PendingImage(digest, pixels, asyncio.Future())
        job.num_waiting += 1
        if hit := self._cache.get(digest):  # It arrived while this copy was being decoded.
            job.outcome.set_result(hit)
        else:
            self._jobs[digest] = job
        return job

    async def _work(self) -> None:
        while True:
            self._jobs = {digest: job for digest, job in self._jobs.items() if job.num_waiting}
            if not self._jobs:
                return
            await self._run(list(self._jobs.values())[: self._config.options.encoder_batch_size])

    async def _run(self, batch: list[PendingImage]) -> None:
        log.debug("encoding a batch", extra={"fields": {"images": len(batch)}})
        outcomes: Sequence[Outcome]
        try:
            outcomes = await self._engine.encode_images(EncodeRequest([j.pixels for j in batch]))
        except EnginebayError as error:
            if batch[1:] and isinstance(error, InvalidRequest | EngineError):
                # One image may be at fault, or the batch too large for the device.
                for job in batch:
                    await self._run([job])
                return
            outcomes = [error] * len(batch)
        for job, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, ImageEmbedding):
                with suppress(ValueError):  # It is larger than the whole cache.
                    self._cache[job.digest] = outcome
            del self._jobs[job.digest]
            job.outcome.set_result(outcome)
