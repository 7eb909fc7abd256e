"""Replaces a torch model's RMS norms with a fused form, where a trial shows the same result."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def fuse_norms(model: PreTrainedModel) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and (fused := _equivalent_norm(module)):
            module.forward = fused


def _equivalent_norm(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    takes_one_input = len(inspect.signature(module.forward).parameters) == 1
    if weight is None or weight.ndim != 1 or eps is None or not takes_one_input:
        return None
    # Rows of very different sizes show how epsilon is used, and a varied weight how that is.
    wave, sizes = torch.arange(len(weight)).sin(), torch.tensor([[1e-3], [1.0], [100.0]])
    x, trial = ((wave + 0.5) * sizes).to(weight), (wave + 2).to(weight)
    expected = torch.func.functional_call(module, {"weight": trial}, (x,))
    tolerance = 8 * torch.finfo(weight.dtype).eps
    # Gemma adds 1 to its weight, a sum that only float32 holds well enough.
    for offset in (0, 1) if weight.dtype == torch.float32 else (0,):
        actual = _rms_norm(trial + offset, eps)(x)
        if actual.dtype == expected.dtype and torch.allclose(actual, expected, tolerance, 0):
            return _rms_norm(weight + offset, eps)
    return None


def _rms_norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return lambda x: torch.rms_norm(x, weight.shape, weight, eps)
    # On a CPU, torch's own is twice as many operations as this.
    floor, scale = torch.tensor(len(weight) * eps).sqrt(), weight * len(weight) ** 0.5
    return lambda x: x.div(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)).mul_(scale)
