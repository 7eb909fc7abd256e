"""Decode attention on a CPU, for any number of sequences, reading the cache in place.

Which slots each query head sees is a sparse pattern, shared by all layers. The scores are a matrix
product sampled at that pattern, and the output is a weighted sum of rows, which `embedding_bag` is.
"""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ...batch.sequence import Chunk
from .kv_cache import KVCache, LayerCache

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


@dataclass(frozen=True, slots=True)
class Pattern:
    matrix: Tensor
    """Sparse [tokens * heads, kv heads * slots]. Each layer overwrites its values."""
    scores: Tensor
    columns: Tensor
    offsets: Tensor
    by_sequence: list[Tensor]
    """Views of `scores`, each [heads, length]."""


class SparseDecode:
    def __init__(self, cache: KVCache, chunks: list[Chunk]) -> None:
        self.num_tokens = len(chunks)
        self._cache = cache
        self._chunks = chunks
        self._patterns: dict[tuple[str, int | None, int, int], Pattern] = {}

    def __call__(self, query: Tensor, layer: LayerCache) -> Tensor:
        spec = layer.spec
        key = (spec.layer_type, spec.window, spec.num_heads, spec.num_kv_heads)
        pattern = self._patterns.get(key) or self._patterns.setdefault(key, self._pattern(layer))
        queries = query.transpose(1, 2).reshape(-1, spec.head_dim)
        keys, values = layer.keys.view(-1, spec.head_dim), layer.values.view(-1, spec.head_dim)
        matrix = pattern.matrix
        torch.sparse.sampled_addmm(matrix, queries, keys.T, beta=0, alpha=spec.scale, out=matrix)
        if spec.softcap:
            pattern.scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
        has_sinks = spec.sinks is not None
        log_sums = [scores.logsumexp(-1) for scores in pattern.by_sequence if has_sinks]
        for scores in pattern.by_sequence:
            torch.softmax(scores, -1, out=scores)
        output = torch.embedding_bag(
            values, pattern.columns, pattern.offsets, False, 0, False, pattern.scores, True
        )[0].view(1, self.num_tokens, spec.num_heads, spec.head_dim)
        if spec.sinks is not None:
            output *= (torch.stack(log_sums) - spec.sinks).sigmoid()[..., None]
        return output

    def _pattern(self, layer: LayerCache) -> Pattern:
        cache, spec, heads = self._cache, layer.spec, layer.spec.num_heads
        bases = torch.arange(heads)[:, None] // (heads // spec.num_kv_heads) * layer.num_slots
        slots = [
            cache.slot_tensor(
                chunk.sequence.block_table(is_sliding=spec.is_sliding),
                spec.first_seen(chunk.start),
                chunk.end,
            )
            for chunk in self._chunks
        ]
        lengths = [len(each) for each in slots]
        columns = torch.cat([(bases + each).view(-1) for each in slots])
        offsets = torch.tensor([0] + [length for length in lengths for _ in range(heads)]).cumsum(0)
        shape = (len(lengths) * heads, spec.num_kv_heads * layer.num_slots)
        scores = torch.zeros(len(columns))
        matrix = torch.sparse_csr_tensor(offsets, columns, scores, shape, check_invariants=False)
        parts = scores.split([heads * length for length in lengths])
        return Pattern(matrix, scores, columns, offsets, [part.view(heads, -1) for part in parts])
