"""Makes dynamic RoPE follow the length of the sequence in hand, as in a fresh `generate`."""

from typing import Any

import torch
from torch import Tensor, nn


def forget_lengths(model: nn.Module) -> None:
    """transformers keeps the frequencies of the longest sequence so far, until it sees a short one.

    So each rotary layer is first shown a single token.
    """
    for module in model.modules():
        if hasattr(module, "original_max_seq_len"):
            module.register_forward_pre_hook(
                lambda rotary, args, kwargs: _reset(rotary, *args, **kwargs), with_kwargs=True
            )


def _reset(rotary: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> None:
    rotary.forward(x, torch.zeros_like(position_ids[..., :1]), *args, **kwargs)
