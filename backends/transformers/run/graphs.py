"""Replays decode steps as CUDA graphs, one for each bucket of batch sizes.

A graph reads fixed addresses. A step copies its inputs there, padded up to its bucket with rows
that attend to one slot of the cache's spare block.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels.cuda.attention import TritonAttention, block_tables
from ..schedule.sequence import Chunk
from .attention import Batch, attending
from .paged import PagedRunner, rope_positions
from .recurrent import StateGroup
from .transfer import upload

log = logging.getLogger(__name__)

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
        self, runner: PagedRunner, capture: Capture, max_num_seqs: int, context_length: int
    ) -> None:
        self._runner = runner
        self._cache = cache = runner.cache
        buckets = BUCKETS[: bisect_left(BUCKETS, max_num_seqs) + 1]
        shape = (buckets[-1], -(-context_length // cache.block_size))
        states = (runner.states.empty_slot, runner.states.spare_slot) if runner.states else (0, 0)
        spare_slots = [cache.spare_blocks[kind] * cache.block_size for kind in cache.kinds]
        self._padding = [0, 0, 1, 0, *states, *spare_slots]
        # A column for each sequence, as `_column` makes it, so that one copy sends them all.
        self._inputs = torch.tensor([self._padding] * shape[0], device=cache.device).T.contiguous()
        self._tables = {
            kind: self._inputs.new_full(shape, cache.spare_blocks[kind], dtype=torch.int32)
            for kind in cache.kinds
        }
        self._offsets = torch.arange(shape[0] + 1, device=cache.device)
        self._logits = torch.empty(0)
        self._replays: dict[int, Forward] = {}
        failures: dict[int, str] = {}
        # Largest first, so that the others fit in the memory that it leaves.
        for size in reversed(buckets):
            try:
                self._replays[size] = capture(partial(self._forward, size))
            except RuntimeError as error:
                failures[size] = str(error)
        self.sizes = sorted(self._replays)
        if failures:
            log.warning(
                "decoding without CUDA graphs for batches of %s, since their capture failed: %s",
                *(", ".join(map(str, sorted(failures))), failures[min(failures)]),
            )

    def can_run(self, chunks: list[Chunk]) -> bool:
        return len(chunks) <= max(self.sizes, default=0) and all(map(_is_plain_decode, chunks))

    def run(self, chunks: list[Chunk]) -> Tensor:
        count = len(chunks)
        size = self.sizes[bisect_left(self.sizes, count)]
        columns = [*map(self._column, chunks)] + [self._padding] * (size - count)
        self._inputs[:, :size].copy_(upload(torch.tensor(columns), self._cache.device).T)
        for kind, fixed in self._tables.items():
            tables = block_tables(chunks, is_sliding=kind)
            fixed[:count, : tables.shape[1]].copy_(upload(tables, fixed.device))
            if count < size:
                fixed[count:size, 0].fill_(self._cache.spare_blocks[kind])
        self._replays[size]()
        return self._logits[:count].clone()

    def _column(self, chunk: Chunk) -> list[int]:
        sequence, cache = chunk.sequence, self._cache
        position = on_axes[0][-1] if (on_axes := rope_positions(chunk)) else chunk.start
        column = [*chunk.token_ids, position, chunk.end, sequence.is_long]
        column += self._runner.state_slots(chunk)
        for kind in cache.kinds:
            column += cache.slots(sequence, chunk.start, chunk.end, is_sliding=kind)
        return column

    def _forward(self, size: int) -> None:
        token_ids, positions, lengths, is_long, sources, targets, *slots = self._inputs[:, :size]
        tables = {kind: fixed[:size] for kind, fixed in self._tables.items()}
        batch = Batch(
            cache=self._cache,
            slots=dict(zip(self._cache.kinds, slots, strict=True)),
            readers=[TritonAttention(self._cache, tables, lengths, self._offsets, [1] * size)],
            positions=positions,
            is_long=is_long,
            states=self._runner.states,
            state_groups=[StateGroup(size, sources, targets)],
        )
        with attending(batch):
            inputs = {"input_ids": token_ids[None], "position_ids": positions[None]}
            logits = self._runner.model(**inputs, use_cache=False).logits[0]
        if not len(self._logits):  # A capture's first run is not recorded.
            self._logits = logits.new_empty(self._inputs.shape[1], logits.shape[1])
        self._logits[:size] = logits


def _is_plain_decode(chunk: Chunk) -> bool:
    """A graph has one position for each token. M-RoPE's first axis is not one of RoPE's."""
    sequence = chunk.sequence
    is_flat = all(len(set(axes[-3:])) == 1 for axes in rope_positions(chunk))
    return len(chunk) == 1 and sequence.is_decoding and sequence.adapter is None and is_flat
