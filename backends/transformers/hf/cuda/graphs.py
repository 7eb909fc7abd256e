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

from ....shared.tensors import upload
from ...batch.inputs import rope_positions
from ...batch.sequence import Chunk
from ..paged.attention import PagedBatch, attending
from ..paged.recurrent import StateGroup
from ..paged.runner import PagedRunner
from .attention import TritonAttention, block_tables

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


class GraphedRunner(PagedRunner):
    """`runner`, but for the steps that a graph can replay."""

    def __init__(
        self, runner: PagedRunner, capture: Capture, max_num_seqs: int, context_length: int
    ) -> None:
        cache = runner.cache
        super().__init__(
            runner.model, runner.adapters, cache, runner.states, runner.kernel, runner.vocab_size
        )
        buckets = BUCKETS[: bisect_left(BUCKETS, max_num_seqs) + 1]
        shape = (buckets[-1], -(-context_length // cache.block_size))
        states = (runner.states.empty_slot, runner.states.spare_slot) if runner.states else (0, 0)
        spare_slots = [cache.spare_blocks[kind] * cache.block_size for kind in cache.kinds]
        self._padding = [0, 0, 1, 0, *states, *spare_slots]
        # A column for each sequence, as `_column` makes it, so that one copy sends them all.
        self._columns = torch.tensor([self._padding] * shape[0], device=cache.device).T.contiguous()
        self._tables = {
            kind: self._columns.new_full(shape, cache.spare_blocks[kind], dtype=torch.int32)
            for kind in cache.kinds
        }
        self._offsets = torch.arange(shape[0] + 1, device=cache.device)
        self._output = torch.empty(0)
        self._replays: dict[int, Forward] = {}
        failures: dict[int, str] = {}
        # Largest first, so that the others fit in the memory that it leaves.
        for size in reversed(buckets):
            try:
                self._replays[size] = capture(partial(self._forward, size))
            except RuntimeError as error:
                failures[size] = str(error)
        self.graph_sizes = sorted(self._replays)
        if failures:
            log.warning(
                "decoding without CUDA graphs for batches of %s, since their capture failed: %s",
                *(", ".join(map(str, sorted(failures))), failures[min(failures)]),
            )

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        if len(chunks) <= max(self.graph_sizes, default=0) and all(map(_is_plain_decode, chunks)):
            return list(self._replay(chunks).split(1))
        return super().run(chunks)

    def _replay(self, chunks: list[Chunk]) -> Tensor:
        count = len(chunks)
        size = self.graph_sizes[bisect_left(self.graph_sizes, count)]
        columns = [*map(self._column, chunks)] + [self._padding] * (size - count)
        self._columns[:, :size].copy_(upload(torch.tensor(columns), self.cache.device).T)
        for kind, fixed in self._tables.items():
            tables = block_tables(chunks, is_sliding=kind)
            fixed[:count, : tables.shape[1]].copy_(upload(tables, fixed.device))
            if count < size:
                fixed[count:size, 0].fill_(self.cache.spare_blocks[kind])
        self._replays[size]()
        return self._output[:count].clone()

    def _column(self, chunk: Chunk) -> list[int]:
        sequence, cache = chunk.sequence, self.cache
        position = on_axes[0][-1] if (on_axes := rope_positions(chunk)) else chunk.start
        column = [*chunk.token_ids, position, chunk.end, sequence.is_long]
        column += self.state_slots(chunk)
        for kind in cache.kinds:
            column += cache.slots(sequence, chunk.start, chunk.end, is_sliding=kind)
        return column

    def _forward(self, size: int) -> None:
        token_ids, positions, lengths, is_long, sources, targets, *slots = self._columns[:, :size]
        tables = {kind: fixed[:size] for kind, fixed in self._tables.items()}
        batch = PagedBatch(
            cache=self.cache,
            slots=dict(zip(self.cache.kinds, slots, strict=True)),
            readers=[TritonAttention(self.cache, tables, lengths, self._offsets, [1] * size)],
            positions=positions,
            is_long=is_long,
            states=self.states,
            state_groups=[StateGroup(size, sources, targets)],
        )
        with attending(batch):
            inputs = {"input_ids": token_ids[None], "position_ids": positions[None]}
            logits = self.model(**inputs, use_cache=False).logits[0]
        if not len(self._output):  # A capture's first run is not recorded.
            self._output = logits.new_empty(self._columns.shape[1], logits.shape[1])
        self._output[:size] = logits


def _is_plain_decode(chunk: Chunk) -> bool:
    """A graph has one position for each token. M-RoPE's first axis is not one of RoPE's."""
    sequence = chunk.sequence
    is_flat = all(len(set(axes[-3:])) == 1 for axes in rope_positions(chunk))
    return len(chunk) == 1 and sequence.is_decoding and sequence.adapter is None and is_flat
