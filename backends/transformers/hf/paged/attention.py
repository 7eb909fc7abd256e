"""The attention function that transformers' models call, and the batch that it serves.

A step's chunks lie end to end in one row, without padding. The model sees no cache and no mask:
each layer hands over its new keys and values, and the current `PagedBatch` knows whose they are.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from .kv_cache import KVCache, LayerCache
from .recurrent import StateCache, StateGroup

NAME = "enginebay"
REWRITE = "enginebay_rewrite"
"""An attention module may have an attribute of this name: an `Attend` that calls `attend`."""

Options = dict[str, Any]
Attend = Callable[[Tensor, Tensor, Tensor, Options], Tensor]
"""From [1, heads, tokens, dim] queries, keys and values, to [1, tokens, heads, dim]."""

_current: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        options["attention_mask"] = attention_mask
    return vars(module).get(REWRITE, attend)(query, key, value, options), None


AttentionInterface.register(NAME, _attention)


def attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    if (missing := key.shape[-1] - value.shape[-1]) <= 0:
        return _current.get()(query, key, value, options)
    # The cache and the kernels know one width, so narrower values are padded to it.
    return _current.get()(query, key, pad(value, (0, missing)), options)[..., :-missing]


def attend_uncached(query: Tensor, key: Tensor, value: Tensor, _: Options) -> Tensor:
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


class Reader(Protocol):
    """Attends for `num_tokens` adjacent tokens of the batch, whose keys are already cached."""

    num_tokens: int

    def __call__(self, query: Tensor, layer: LayerCache) -> Tensor: ...


@dataclass(slots=True, kw_only=True)
class PagedBatch:
    """The `Attend` of one forward pass. Layers are told apart by the order of their calls."""

    cache: KVCache
    slots: dict[bool, Tensor]
    """By `is_sliding`, where each token's keys and values go."""
    readers: list[Reader]
    positions: Tensor
    is_long: Tensor | None = None
    """For each token, whether its sequence is past LongRoPE's switch."""
    states: StateCache | None = None
    state_groups: list[StateGroup] = field(default_factory=list)
    _num_calls: int = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, _: Options) -> Tensor:
        layer = self.cache.layers[self._num_calls]
        self._num_calls += 1
        if (spec := layer.spec).shares is None:
            layer.keys.index_copy_(2, self.slots[spec.is_sliding], key)
            if not spec.is_latent:
                layer.values.index_copy_(2, self.slots[spec.is_sliding], value)
        if len(self.readers) == 1:
            return self.readers[0](query, layer)
        parts = query.split([reader.num_tokens for reader in self.readers], dim=2)
        return torch.cat([read(x, layer) for read, x in zip(self.readers, parts, strict=True)], 1)


def current_batch() -> PagedBatch | None:
    """None in a trial run."""
    function = _current.get(None)
    return function if isinstance(function, PagedBatch) else None
