"""Replays decode steps as CUDA graphs, one for each bucket of batch sizes.

A graph reads fixed addresses. A step copies its inputs there, padded up to its bucket with rows
that attend to one slot of the cache's spare block.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..kernels.cuda.triton_decode import TritonDecode, block_tables
from ..schedule.sequence import Chunk
from .attention import Batch, KVCache, attending

Forward = Callable[[], None]
Capture = Callable[[Forward], Forward]
"""Records a forward pass, and returns what replays it."""

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class CudaCapture:
    """All graphs share one memory pool, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Forward) -> Forward:
        # A first run compiles kernels and makes workspaces, which a capture may not do.
        forward()
        # A model that waits on the GPU, as routing to experts can, should fail before the capture.
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, self._pool):
            forward()
        return graph.replay


class DecodeGraphs:
    def __init__(
        self,
        model: PreTrainedModel,
        cache: KVCache,
        capture: Capture,
        max_num_seqs: int,
        context_length: int,
    ) -> None:
        self._model = model
        self._cache = cache
        self._sizes = BUCKETS[: bisect_left(BUCKETS, max_num_seqs) + 1]
        largest, width = self._sizes[-1], -(-context_length // cache.block_size)
        self._padding = (0, 0, cache.spare_block * cache.block_size, 1)
        # Token ids, positions, slots and lengths, so that one copy sends them all.
        self._inputs = torch.tensor([self._padding] * largest, device=cache.device).T.contiguous()
        self._tables = self._inputs.new_full((largest, width), cache.spare_block, dtype=torch.int32)
        first = self._logits_of(1)
        self._logits = first.new_empty(largest, first.shape[1])
        # Largest first, so that the others fit in the memory that it leaves.
        self._replays = {size: capture(partial(self._forward, size)) for size in self._sizes[::-1]}

    def can_run(self, chunks: list[Chunk]) -> bool:
        return len(chunks) <= self._sizes[-1] and all(
            len(chunk) == 1 and chunk.sequence.is_decoding and chunk.sequence.adapter is None
            for chunk in chunks
        )

    def run(self, chunks: list[Chunk]) -> Tensor:
        count = len(chunks)
        size = self._sizes[bisect_left(self._sizes, count)]
        rows = [
            (*c.token_ids, c.start, *self._cache.slots(c.sequence.blocks, c.start, c.end), c.end)
            for c in chunks
        ]
        self._inputs[:, :size].copy_(torch.tensor(rows + [self._padding] * (size - count)).T)
        tables = block_tables(chunks)
        self._tables[:count, : tables.shape[1]].copy_(tables)
        self._tables[count:size, 0] = self._cache.spare_block
        self._replays[size]()
        return self._logits[:count].clone()

    def _forward(self, size: int) -> None:
        self._logits[:size] = self._logits_of(size)

    def _logits_of(self, size: int) -> Tensor:
        token_ids, positions, slots, lengths = self._inputs[:, :size]
        reader = TritonDecode(self._cache, self._tables[:size], lengths)
        with attending(Batch(self._cache, slots, [reader])):
            output = self._model(token_ids[None], position_ids=positions[None], use_cache=False)
        return output.logits[0]
