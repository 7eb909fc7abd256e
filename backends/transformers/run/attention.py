"""The attention function that transformers' models call, and the paged KV cache that it owns.

A step's chunks lie end to end in one row, without padding. The model sees no cache and no mask:
each layer hands over its new keys and values, and the current `Batch` knows whose they are.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..schedule.sequence import Chunk

NAME = "enginebay"

Attend = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
"""From [1, heads, tokens, dim] queries, keys and values, to [1, tokens, heads, dim]."""

_current: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        kwargs["attention_mask"] = attention_mask
    return _current.get()(query, key, value, kwargs), None


AttentionInterface.register(NAME, _attention)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _current.get()(query, key, value, {})


def attend_uncached(query: Tensor, key: Tensor, value: Tensor, _: dict[str, Any]) -> Tensor:
    """An `Attend` for trial runs at load, which have no batch."""
    output = scaled_dot_product_attention(query, key, value, enable_gqa=True)
    return output.transpose(1, 2).contiguous()


@contextmanager
def attending(function: Attend) -> Iterator[None]:
    token = _current.set(function)
    try:
        yield
    finally:
        _current.reset(token)


@dataclass(frozen=True, slots=True)
class LayerSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    """How many positions a token sees, itself included; None is all."""
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Layer:
    spec: LayerSpec
    keys: Tensor
    values: Tensor
    """Both [1, kv heads, slots, dim]. Block b holds the slots from b * block_size on."""


class KVCache:
    """Its memory is never initialised, so a CPU commits each page only when it is first written.

    Nothing may read a slot that its sequence has not written, even under a mask: it may hold NaN.
    """

    def __init__(
        self, specs: list[LayerSpec], num_blocks: int, block_size: int, device: torch.device
    ) -> None:
        self.block_size = block_size
        self.device = device
        self.spare_block = num_blocks
        """One block beyond the pool's, where the padding rows of a CUDA graph write."""
        self.num_slots = (num_blocks + 1) * block_size
        self.layers = [Layer(spec, self._allocate(spec), self._allocate(spec)) for spec in specs]

    def slots(self, blocks: list[int], start: int, end: int) -> list[int]:
        size = self.block_size
        return [blocks[position // size] * size + position % size for position in range(start, end)]

    def locate(self, blocks: list[int], start: int, end: int) -> slice | Tensor:
        """The slots of these positions: as a slice if they are adjacent, which needs no copy."""
        size = self.block_size
        used, offset = blocks[start // size : -(-end // size)], start % size
        if used == list(range(used[0], used[0] + len(used))):
            return slice(used[0] * size + offset, used[0] * size + offset + end - start)
        return self.slot_tensor(blocks, start, end).to(self.device)

    def slot_tensor(self, blocks: list[int], start: int, end: int) -> Tensor:
        """`slots`, for a range that may be long."""
        slots = np.array(blocks)[:, None] * self.block_size + np.arange(self.block_size)
        return torch.from_numpy(slots.ravel()[start:end])

    def _allocate(self, spec: LayerSpec) -> Tensor:
        shape = (1, spec.num_kv_heads, self.num_slots, spec.head_dim)
        return torch.empty(shape, dtype=spec.dtype, device=self.device)


class Reader(Protocol):
    """Attends for `num_tokens` adjacent tokens of the batch, whose keys are already cached."""

    num_tokens: int

    def __call__(self, query: Tensor, layer: Layer) -> Tensor: ...


class Batch:
    """The `Attend` of one forward pass. Layers are told apart by the order of their calls."""

    def __init__(self, cache: KVCache, slots: Tensor, readers: list[Reader]) -> None:
        self._layers = iter(cache.layers)
        self._slots = slots
        self._readers = readers
        self._sizes = [reader.num_tokens for reader in readers]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, _: dict[str, Any]) -> Tensor:
        layer = next(self._layers)
        layer.keys.index_copy_(2, self._slots, key)
        layer.values.index_copy_(2, self._slots, value)
        if len(self._readers) == 1:
            return self._readers[0](query, layer)
        parts = zip(self._readers, query.split(self._sizes, dim=2), strict=True)
        return torch.cat([reader(part, layer) for reader, part in parts], dim=1)


class ChunkReader:
    """Attends for one chunk with torch's fused kernel, on any device."""

    def __init__(self, cache: KVCache, chunk: Chunk) -> None:
        self.num_tokens = len(chunk)
        self._cache = cache
        self._chunk = chunk
        self._plans: dict[int | None, tuple[slice | Tensor, Tensor | None]] = {}

    def __call__(self, query: Tensor, layer: Layer) -> Tensor:
        spec = layer.spec
        if spec.window not in self._plans:
            self._plans[spec.window] = self._plan(spec)
        slots, mask = self._plans[spec.window]
        if isinstance(slots, slice):
            keys, values = layer.keys[:, :, slots], layer.values[:, :, slots]
        else:
            keys, values = layer.keys.index_select(2, slots), layer.values.index_select(2, slots)
        if self.num_tokens == 1:
            # Heads that share keys pose as tokens of one head, so the keys are read once.
            grouped = query.reshape(1, spec.num_kv_heads, -1, spec.head_dim)
            output = scaled_dot_product_attention(grouped, keys, values, scale=spec.scale)
            return output.reshape(1, 1, spec.num_heads, spec.head_dim)
        if mask is not None and not query.is_cpu:
            # The GPU kernels that take a mask want keys for every head.
            group = spec.num_heads // spec.num_kv_heads
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        output = scaled_dot_product_attention(
            query, keys, values, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous()

    def _plan(self, spec: LayerSpec) -> tuple[slice | Tensor, Tensor | None]:
        """The slots that the chunk sees, and its mask unless that is the usual triangle."""
        chunk, device = self._chunk, self._cache.device
        window = min(spec.window or chunk.end, chunk.end)
        first = max(chunk.start + 1 - window, 0)
        slots = self._cache.locate(chunk.sequence.blocks, first, chunk.end)
        if len(chunk) == 1 or (chunk.start == 0 and window == chunk.end):
            return slots, None
        if device.type == "cuda" and window == chunk.end:
            return slots, causal_lower_right(len(chunk), chunk.end)
        seen = torch.ones(len(chunk), chunk.end - first, dtype=torch.bool, device=device)
        seen = seen.tril(chunk.start - first).triu(chunk.start - first - window + 1)
        return slots, torch.where(seen, 0.0, -torch.inf).to(spec.dtype)
