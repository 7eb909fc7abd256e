"""The embedded engine for embedding, reranking and token classification: one pass a request."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import transformers

from ....common.config.options import convert
from ....common.config.schema import Count, ModelConfig
from ....common.engine import Engine, EngineInfo, Feature, PoolRequest
from ....common.engine.tensor import Tensor
from ....common.errors import EngineDead, InvalidRequest
from ...shared.tensors import dtype_name
from ..load.capacity import wanted_context
from .batching import Batcher
from .model import PoolingModel

log = logging.getLogger(__name__)

FEATURES = {
    "embed": frozenset({Feature.EMBED, Feature.EMBED_TOKENS}),
    "rerank": frozenset({Feature.RERANK}),
    "classify_tokens": frozenset({Feature.CLASSIFY_TOKENS}),
}
# A CPU gains nothing from more, and a newcomer would wait longer for the pass under way.
HOST_BATCH_TOKENS = 2048
DEVICE_BATCH_TOKENS = 16384
MAX_NUM_SEQS = 256
GENERATION_SETTINGS = (
    *("gpu_memory_utilization", "enable_prompt_embeds", "limit_mm_per_prompt"),
    *("mm_processor_kwargs", "kv_cache_memory_bytes", "block_size", "num_speculative_tokens"),
)


async def start(config: ModelConfig) -> Engine:
    for name in GENERATION_SETTINGS:
        if getattr(config.settings, name, None) or name in config.engine_args:
            log.warning("ignoring %r, which is for models that generate", name)
    if wanted_context(config) < (config.settings.max_model_len or 0):
        log.warning("max_model_len is cut to the checkpoint's %d", wanted_context(config))
    # One thread loads and runs the model, so that there is one team of OpenMP workers.
    worker = ThreadPoolExecutor(1, "pool")
    try:
        model = await asyncio.get_running_loop().run_in_executor(worker, PoolingModel, config)
    except BaseException:
        worker.shutdown(wait=False)
        raise
    return PoolingEngine(config, model, worker)


class PoolingEngine(Engine):
    def __init__(
        self, config: ModelConfig, model: PoolingModel, worker: ThreadPoolExecutor
    ) -> None:
        hf = model.hf
        self.info = EngineInfo(
            version=transformers.__version__,
            features=FEATURES[config.checkpoint.task],
            context_length=wanted_context(config),
            vocab_size=hf.config.get_text_config().vocab_size,
            hidden_size=hf.config.get_text_config().hidden_size,
            device=str(hf.device),
            dtype=dtype_name(hf.dtype),
            memory={"weights": hf.get_memory_footprint()},
        )
        name = "max_num_batched_tokens"
        default = HOST_BATCH_TOKENS if hf.device.type == "cpu" else DEVICE_BATCH_TOKENS
        max_tokens = convert(name, config.engine_args.get(name) or default, Count)
        max_rows = (config.settings.max_num_seqs or MAX_NUM_SEQS) if model.can_pad else 1
        self._worker = worker
        self._batcher = Batcher(model.forward, worker, max_tokens, max_rows)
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
