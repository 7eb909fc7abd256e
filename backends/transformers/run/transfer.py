"""Sends a step's small inputs to the model's device."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU waits for all of its queued work. This one only joins the queue.

    CUDA stages unpinned memory before the call returns, so the source may go. MPS does not.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")
