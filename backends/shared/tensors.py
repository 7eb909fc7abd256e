"""Converts between the core's `Tensor` and torch's, for the engine adapters."""

import torch

from ...common.engine.tensor import Tensor


def dtype_name(dtype: torch.dtype) -> str:
    """The name that settings and the core use, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def to_torch(tensor: Tensor) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(tensor.data), dtype=getattr(torch, tensor.dtype))
    return flat.reshape(tensor.shape)


def from_torch(tensor: torch.Tensor) -> Tensor:
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
    return Tensor(dtype_name(tensor.dtype), tuple(tensor.shape), data)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain copy to a GPU waits for all of its queued work. This one only joins the queue.

    CUDA stages unpinned memory before the call returns, so the source may go. MPS does not.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")
