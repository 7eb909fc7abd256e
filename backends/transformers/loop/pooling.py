"""The embedded engine for embedding, reranking and token classification: one pass a request."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from ....common.config.schema import ModelConfig
from ....common.engine import Engine, EngineInfo, Feature, PoolRequest
from ....common.engine.tensor import Tensor
from ....common.errors import EngineDead, InvalidRequest
from ..batch.pooler import Pooler
from .capacity import wanted_context
from .pool_batches import Batcher

log = logging.getLogger(__name__)

FEATURES = {
    "embed": frozenset({Feature.EMBED, Feature.EMBED_TOKENS}),
    "rerank": frozenset({Feature.RERANK}),
    "classify_tokens": frozenset({Feature.CLASSIFY_TOKENS}),
}
GENERATION_SETTINGS = (
    *("gpu_memory_utilization", "enable_prompt_embeds", "limit_mm_per_prompt"),
    *("mm_processor_kwargs", "kv_cache_memory_bytes", "block_size", "num_speculative_tokens"),
)


async def start(config: ModelConfig, load: Callable[[], Pooler]) -> Engine:
    for name in GENERATION_SETTINGS:
        if getattr(config.settings, name, None) or name in config.engine_args:
            log.warning("ignoring %r, which is for models that generate", name)
    if wanted_context(config) < (config.settings.max_model_len or 0):
        log.warning("max_model_len is cut to the checkpoint's %d", wanted_context(config))
    # One thread loads and runs the model, so that there is one team of OpenMP workers.
    worker = ThreadPoolExecutor(1, "pool")
    try:
        model = await asyncio.get_running_loop().run_in_executor(worker, load)
    except BaseException:
        worker.shutdown(wait=False)
        raise
    return PoolingEngine(config, model, worker)


class PoolingEngine(Engine):
    def __init__(self, config: ModelConfig, model: Pooler, worker: ThreadPoolExecutor) -> None:
        self.info = EngineInfo(
            version=metadata.version("transformers"),
            features=FEATURES[config.checkpoint.task],
            context_length=wanted_context(config),
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            device=model.device_name,
            dtype=model.dtype_name,
            runtime=model.runtime,
            memory={"weights": model.weight_bytes},
        )
        self._worker = worker
        self._batcher = Batcher(model, worker)
        self._running = asyncio.create_task(self._batcher.run())
        self._running.add_done_callback(lambda _: self._batcher.fail_all(EngineDead(self._end())))

    async def pool(self, request: PoolRequest) -> Tensor:
        if request.output not in self.info.features:
            return await super().pool(request)
        if not 0 < len(request.token_ids) <= self.info.context_length:
            raise InvalidRequest(f"the input must have 1 to {self.info.context_length} tokens")
        if self._running.done():
            raise EngineDead(self._end())
        return await self._batcher.submit(request)

    async def wait_dead(self) -> str:
        await asyncio.wait([self._running])
        return self._end()

    async def close(self) -> None:
        self._running.cancel()
        await asyncio.to_thread(self._worker.shutdown)

    def _end(self) -> str:
        is_closed = self._running.cancelled()
        return "the engine was closed" if is_closed else str(self._running.exception())
