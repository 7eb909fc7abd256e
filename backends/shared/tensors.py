"""Converts between the core's `Tensor` and torch's, for the engine adapters."""

import torch

from ...common.engine.tensor import Tensor


def to_torch(tensor: Tensor) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(tensor.data), dtype=getattr(torch, tensor.dtype))
    return flat.reshape(tensor.shape)


def from_torch(tensor: torch.Tensor) -> Tensor:
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
    return Tensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)
