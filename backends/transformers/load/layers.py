"""Puts faster equivalents in place of a loaded model's linear layers and norms.

The model's code stays as it is. What to fuse is found by watching it run, not by layers' names.
"""

import ctypes
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..run.attention import attend_uncached, attending
from . import gemm
from .gemm import Gemm

MAX_PACKING_THREADS = 8
"""Each holds a second copy of the matrix that it packs."""


class Fused:
    """Linear layers that read one input, such as Q, K and V, computed as one product."""

    def __init__(self, product: Gemm, sizes: list[int]) -> None:
        self._product = product
        self._sizes = sizes
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output(self, index: int, x: Tensor) -> Tensor:
        if index == 0 or x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self._product(x).split_with_sizes(self._sizes, -1)))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output.contiguous()


class PackedLinear(nn.Module):
    def __init__(self, original: nn.Linear, product: Gemm) -> None:
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        self.bias = original.bias
        self.forward = product

    @cached_property
    def weight(self) -> Tensor:
        """Rebuilt for the rare model that reads a layer's weight as well as calling it."""
        columns = self.forward(torch.eye(self.in_features))
        return (columns if self.bias is None else columns - self.bias).T


def find_linear_groups(model: PreTrainedModel) -> list[list[str]]:
    """The linear layers that text passes through, grouped where they take the very same tensor."""
    inputs: dict[str, Tensor] = {}

    def record(path: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args:
            inputs.setdefault(path, args[0])

    with attending(attend_uncached), ExitStack() as hooks:
        for path, module in model.named_modules():
            if type(module) is nn.Linear:
                hooks.enter_context(module.register_forward_pre_hook(partial(record, path)))
        model(torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    groups: dict[tuple[str, int, bool], list[str]] = {}
    for path, x in inputs.items():
        has_bias = model.get_submodule(path).bias is not None
        groups.setdefault((path.rpartition(".")[0], id(x), has_bias), []).append(path)
    return list(groups.values())


def pack_linears(model: PreTrainedModel, groups: list[list[str]], *, int8: bool) -> int:
    """Replace each group that can be packed, and return the bytes that the packed weights take."""

    @torch.no_grad()
    def pack(paths: list[str]) -> int:
        num_bytes = _pack_group(model, paths, int8)
        release_memory()
        return num_bytes

    # FBGEMM packs on one thread, slowly. The output layer comes last, and is the largest.
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_PACKING_THREADS)) as pool:
        return sum(pool.map(pack, reversed(groups)))


def _pack_group(model: PreTrainedModel, paths: list[str], int8: bool) -> int:
    layers = [layer for path in paths if isinstance(layer := model.get_submodule(path), nn.Linear)]
    weight = layers[0].weight if len(layers) == 1 else torch.cat([each.weight for each in layers])
    bias = None if layers[0].bias is None else torch.cat([each.bias for each in layers])
    if not (int8 or gemm.fits_float16(weight)):
        return 0
    product = (gemm.pack_int8 if int8 else gemm.pack_float16)(weight, bias)
    fused = Fused(product, [each.out_features for each in layers])
    for index, (path, layer) in enumerate(zip(paths, layers, strict=True)):
        own = product if len(layers) == 1 else partial(fused.output, index)
        model.set_submodule(path, PackedLinear(layer, own))
    return weight.numel() * (1 if int8 else 2)


def fuse_norms(model: PreTrainedModel) -> None:
    """Give each RMS norm a shorter form, wherever that computes the same."""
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


def release_memory() -> None:
    """Hand freed memory back to the system, which glibc otherwise keeps for reuse."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
