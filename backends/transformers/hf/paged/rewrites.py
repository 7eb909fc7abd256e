"""Adapts the kinds of layer that assume one sequence to a batch of many.

Each rewrite finds its layers by their structure, not by the model's name. The probe keeps the
rewrites only if the model then gives its own logits.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..runner import rope_switch
from .attention import REWRITE, Options, attend, current_batch


def rewrite_layers(model: PreTrainedModel, undo: ExitStack, *, has_adapters: bool) -> None:
    """Closing `undo` gives the model its own code back."""
    switch = rope_switch(model)
    module: Any
    for module in model.get_decoder().modules():
        changes: dict[str, Any] = {}
        if is_mixer(module):
            changes = {"forward": partial(_mix, module.forward, module.layer_idx)}
        elif _is_latent(module) and not has_adapters:  # LoRA may hook the matrix that is absorbed.
            changes = {"expand_kv": _keep_latent, REWRITE: partial(_attend_latent, module)}
        elif getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            rewrite = partial(_attend_tuned, module.floor_scale, module.attn_scale)
            changes = {"attn_temperature_tuning": False, REWRITE: rewrite}
        elif switch and type(module).__name__.endswith("RotaryEmbedding"):
            changes = {"forward": partial(_rotate_by_length, module.forward, switch)}
        own = vars(module)
        for name, value in changes.items():
            if name in own:
                undo.callback(own.update, {name: own[name]})
            else:
                undo.callback(own.pop, name)
            own[name] = value


def is_mixer(module: nn.Module) -> bool:
    """Whether this is a recurrent layer. They all begin with a short convolution."""
    return (
        hasattr(module, "layer_idx")
        and any(isinstance(child, nn.Conv1d) for child in module.children())
        and "cache" in inspect.signature(module.forward).parameters
    )


def _mix(
    forward: Callable[..., Tensor], layer_index: int, hidden_states: Tensor, **kwargs: Any
) -> Tensor:
    if (batch := current_batch()) is None or batch.states is None:
        return forward(hidden_states, **kwargs)
    return batch.states.mix(forward, layer_index, hidden_states, batch.state_groups)


def _is_latent(module: nn.Module) -> bool:
    """Whether this is latent attention, with an expanding matrix that is not quantized."""
    expansion = getattr(module, "kv_b_proj", None)
    is_plain = type(expansion) is nn.Linear and type(expansion.weight) is nn.Parameter
    return is_plain and hasattr(module, "expand_kv")


def _keep_latent(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    key = torch.cat([latent, rotated], -1)
    return key, key


def _attend_latent(module: Any, query: Tensor, key: Tensor, _: Tensor, options: Options) -> Tensor:
    """Attend over the latents themselves, which are many times smaller than keys and values.

    The matrix that would expand them is applied to the queries and to the output instead.
    """
    width, rank = module.qk_nope_head_dim, module.kv_b_proj.in_features
    expansion = module.kv_b_proj.weight.view(query.shape[1], -1, rank)
    absorbed = torch.cat([query[..., :width] @ expansion[:, :width], query[..., width:]], -1)
    output = attend(absorbed, key, key, options)[..., :rank]
    return (output.transpose(1, 2) @ expansion[:, width:].mT).transpose(1, 2)


def _attend_tuned(
    period: float, strength: float, query: Tensor, key: Tensor, value: Tensor, options: Options
) -> Tensor:
    """Llama 4 sharpens attention with the position, which its own code takes from its cache."""
    if batch := current_batch():
        scales = ((batch.positions.float() + 1) / period).floor().log1p() * strength + 1
        query = (query * scales[:, None]).to(query.dtype)
    return attend(query, key, value, options)


def _rotate_by_length(
    forward: Callable[..., tuple[Tensor, ...]], switch: int, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, ...]:
    """LongRoPE's own code chooses one set of frequencies, by the largest position that it sees."""
    if (batch := current_batch()) is None or batch.is_long is None:
        return forward(x, position_ids)
    short = forward(x, position_ids.clamp(max=switch - 1))
    long = forward(x, nn.functional.pad(position_ids, (0, 1), value=switch))
    is_long = batch.is_long.bool()[:, None]
    return tuple(a[:, :-1].where(is_long, b) for a, b in zip(long, short, strict=True))
