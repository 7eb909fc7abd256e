"""Attention for one chunk of a sequence, with torch's own operations, on any device."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from ...batch.sequence import Chunk
from .kv_cache import KVCache, LayerCache, LayerSpec

MAX_SCORES = 1 << 24
"""How many scores are held at once where no fused kernel applies."""

Plan = tuple[slice | Tensor, Tensor | None]
"""The slots that a chunk sees, and its mask unless that is the usual triangle."""


class ChunkReader:
    def __init__(self, cache: KVCache, chunk: Chunk) -> None:
        self.num_tokens = len(chunk)
        self._cache = cache
        self._chunk = chunk
        self._plans: dict[tuple[str, int | None, bool], Plan] = {}

    def __call__(self, query: Tensor, layer: LayerCache) -> Tensor:
        spec = layer.spec
        is_fused = spec.softcap is None and spec.sinks is None
        if (kind := (spec.layer_type, spec.window, is_fused)) not in self._plans:
            self._plans[kind] = self._plan(spec, is_fused=is_fused)
        slots, mask = self._plans[kind]
        keys = _select(layer.keys, slots)
        values = keys if spec.is_latent else _select(layer.values, slots)
        # Each KV head is a batch of its own, so its query heads read its keys without a copy.
        query = query.reshape(spec.num_kv_heads, -1, self.num_tokens, spec.head_dim)
        if not is_fused:
            output = _attend_stepwise(query, keys, values, mask, spec)
        elif self.num_tokens == 1:
            # Heads that share keys pose as tokens of one head, so the keys are read once.
            query = query.transpose(1, 2)
            output = scaled_dot_product_attention(query, keys, values, scale=spec.scale)
        else:
            keys, values = (each.expand(-1, query.shape[1], -1, -1) for each in (keys, values))
            output = scaled_dot_product_attention(
                query, keys, values, mask, is_causal=mask is None, scale=spec.scale
            )
        return output.reshape(1, spec.num_heads, self.num_tokens, -1).transpose(1, 2).contiguous()

    def _plan(self, spec: LayerSpec, *, is_fused: bool) -> Plan:
        chunk, device = self._chunk, self._cache.device
        first, media = spec.first_seen(chunk.start), chunk.sequence.media
        blocks = chunk.sequence.block_table(is_sliding=spec.is_sliding)
        slots = self._cache.locate(blocks, first, chunk.end)
        spans = media.spans if media and spec.layer_type in media.span_layers else []
        spans = [span for span in spans if chunk.start < span.stop <= chunk.end]
        if len(chunk) == 1:
            return slots, None
        if is_fused and not spans and spec.first_seen(chunk.end - 1) == first:
            if first == chunk.start:
                return slots, None
            if device.type == "cuda":
                return slots, causal_lower_right(len(chunk), chunk.end - first)
        positions = range(chunk.start, chunk.end)
        lasts = [next((span[-1] for span in spans if at in span), at) for at in positions]
        bounds = torch.tensor([[*map(spec.first_seen, positions)], lasts], device=device)[..., None]
        seen = torch.arange(first, chunk.end, device=device)
        is_hidden = (seen < bounds[0]) | (seen > bounds[1])
        mask = torch.zeros_like(is_hidden, dtype=spec.dtype)
        return slots, mask.masked_fill_(is_hidden, -torch.inf)


def _select(cached: Tensor, slots: slice | Tensor) -> Tensor:
    """[kv heads, 1, positions, dim]"""
    chosen = cached[:, :, slots] if isinstance(slots, slice) else cached.index_select(2, slots)
    return chosen.transpose(0, 1)


def _attend_stepwise(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, spec: LayerSpec
) -> Tensor:
    """For soft-capping and sinks, which the fused kernels lack."""
    num_kv_heads, group, num_tokens, dim = query.shape
    height = max(MAX_SCORES // (spec.num_heads * keys.shape[2]), 1)
    outputs = []
    for start in range(0, num_tokens, height):
        rows = query[:, :, start : start + height].reshape(num_kv_heads, 1, -1, dim)
        scores = (rows @ keys.mT).float().view(num_kv_heads, group, -1, keys.shape[2])
        scores *= spec.scale
        if spec.softcap:
            scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
        if mask is not None:
            scores += mask[start : start + height]
        weights = scores.softmax(-1)
        if spec.sinks is not None:
            sinks = spec.sinks.view(num_kv_heads, group, 1, 1)
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        output = weights.to(values.dtype).view(num_kv_heads, 1, -1, keys.shape[2]) @ values
        outputs.append(output.view(num_kv_heads, group, -1, dim))
    return torch.cat(outputs, 2)
