"""Describes what a model's layers keep for a sequence, by watching one short forward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from ...batch.cache_spec import CacheSpec
from ...batch.media import LONGEST_SPAN
from ..layer_types import ATTENTION_TYPES, RECURRENT_TYPES, SLIDING_TYPES
from ..media.processor import has_own_masks
from .attention import Options, attending
from .kv_cache import KVCache, LayerSpec
from .recurrent import StateCache, StateSpec, describe_state
from .rewrites import is_mixer

UNDERSTOOD_OPTIONS = {
    *("scaling", "sliding_window", "softcap", "s_aux"),
    *("dropout", "position_ids", "is_causal"),
}
UNRELATED_OPTIONS = {"use_cache", "return_dict", "position_embeddings", "logits_to_keep"}


class NotPageable(Exception):
    """Its message completes "... takes the unpaged path, because"."""


@dataclass(frozen=True, slots=True)
class Layout:
    attention: list[LayerSpec]
    states: dict[int, StateSpec]
    """By layer index."""
    longest_span: int

    @property
    def cache_spec(self) -> CacheSpec:
        specs = self.attention
        return CacheSpec(
            per_token=sum(spec.bytes_per_token for spec in specs if not spec.is_sliding),
            per_window_token=sum(spec.bytes_per_token for spec in specs if spec.is_sliding),
            window=max((spec.window or 0 for spec in specs), default=0),
            longest_span=self.longest_span,
            per_state=sum(like.nbytes for spec in self.states.values() for like in spec.values()),
        )

    def allocate(
        self,
        device: torch.device,
        *,
        block_size: int,
        num_blocks: int,
        num_window_blocks: int | None = None,
        num_states: int,
    ) -> tuple[KVCache, StateCache | None]:
        cache = KVCache(self.attention, num_blocks, block_size, device, num_window_blocks)
        return cache, StateCache(self.states, num_states, device) if self.states else None

    def describe(self) -> str:
        """Such as "6 full attention and 18 recurrent layers"."""
        kinds = [
            "latent attention" if spec.is_latent else spec.layer_type.replace("_", " ")
            for spec in self.attention
        ] + ["recurrent"] * len(self.states)
        return " and ".join(f"{kinds.count(kind)} {kind}" for kind in sorted({*kinds})) + " layers"


def trace_states(model: PreTrainedModel, ids: Tensor) -> dict[int, StateSpec]:
    """The model must still have its own attention."""
    config = model.config.get_text_config(decoder=True)
    wanted = [index for index, kind in enumerate(_layer_types(config)) if kind in RECURRENT_TYPES]
    if not wanted:
        return {}
    mixers: list[Any] = [each for each in model.get_decoder().modules() if is_mixer(each)]
    if [mixer.layer_idx for mixer in mixers] != wanted:
        raise NotPageable("its recurrent layers keep their state in a way of their own")
    cache: Any = DynamicCache(config=config)
    model(input_ids=ids, cache=cache, use_cache=True)
    # Mamba 1 starts each chunk from zeros, an error that 16-bit logits may be too coarse to show.
    layer = cache.layers[wanted[0]]
    states = [state for state in layer.recurrent_states.values() if state is not None]
    for state in states:
        state.fill_(torch.nan)
    x = torch.ones(1, 2, config.hidden_size, dtype=model.dtype, device=model.device)
    if states and not mixers[0](x, cache=cache).isnan().any():
        raise NotPageable("its recurrent layers cannot continue a prompt from their state")
    return {index: describe_state(cache.layers[index]) for index in wanted}


def trace_layout(model: PreTrainedModel, ids: Tensor, states: dict[int, StateSpec]) -> Layout:
    """Record what each layer asks of the attention function, which must be ours."""
    config = model.config.get_text_config(decoder=True)
    kinds = [kind for kind in _layer_types(config) if kind in ATTENTION_TYPES]
    calls: list[tuple[Tensor, Tensor, Tensor, Options]] = []

    def record(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        calls.append((query, key, value, options))
        return torch.zeros_like(query).transpose(1, 2).contiguous()

    with attending(record):
        model(input_ids=ids, use_cache=False)
    if len(calls) != len(kinds) or not (calls or states):
        raise NotPageable("not each of its layers calls transformers' attention interface once")
    specs = []
    for kind, call in zip(kinds, calls, strict=True):
        owner = next(index for index, other in enumerate(calls) if other[1] is call[1])
        specs.append(_describe_call(config, kind, *call, owner if owner < len(specs) else None))
    return Layout(specs, states, LONGEST_SPAN if has_own_masks(model) else 0)


def _describe_call(
    config: Any,
    kind: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
    shares: int | None,
) -> LayerSpec:
    used = {name for name, set_to in options.items() if set_to is not None and set_to is not False}
    if unknown := used - UNDERSTOOD_OPTIONS - UNRELATED_OPTIONS:
        raise NotPageable(f"its attention takes {', '.join(sorted(unknown))}")
    if key.shape != value.shape:
        raise NotPageable("its keys and values differ in shape")
    window = config.sliding_window if kind in SLIDING_TYPES else None
    if (options.get("sliding_window", window) or None) != window:
        raise NotPageable("its config and its layers disagree on the sliding window")
    is_chunked = kind == "chunked_attention"
    _, num_heads, _, dim = query.shape
    return LayerSpec(
        num_heads=num_heads,
        num_kv_heads=key.shape[1],
        head_dim=dim,
        scale=float(options.get("scaling") or dim**-0.5),
        window=config.attention_chunk_size if is_chunked else window,
        dtype=key.dtype,
        is_chunked=is_chunked,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        is_latent=key is value,
        shares=shares,
    )


def _layer_types(config: Any) -> list[str]:
    """Without a list, transformers gives every layer the config's window."""
    kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers
