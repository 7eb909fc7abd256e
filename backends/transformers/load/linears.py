"""Runs a torch model's linear layers on the CPU kernels, with weights of 16, 8 or 4 bits.

Decoding on a CPU is bound by reading the weights, so narrower weights are faster ones.
"""

import ctypes
import math
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..kernels.cpu.abi import Format
from ..kernels.cpu.library import Kernels, Matrix
from ..run.attention import attend_uncached, attending

ROWS_AT_ONCE = 256


class CompiledLinear(nn.Module):
    def __init__(self, original: nn.Linear, kernels: Kernels, matrix: Matrix) -> None:
        super().__init__()
        self.out_features, self.in_features = matrix.shape
        self.bias = original.bias
        self._kernels = kernels
        self._matrix = matrix

    def forward(self, x: Tensor) -> Tensor:
        x = x.float().contiguous()
        output = x.new_empty(*x.shape[:-1], self.out_features)
        if x.shape[-1] != self.in_features:
            raise RuntimeError(f"a linear layer of {self.in_features} inputs got {x.shape[-1]}")
        if num_rows := math.prod(x.shape[:-1]):
            self._kernels.linear(self._matrix, x.data_ptr(), num_rows, output.data_ptr())
        return output

    @cached_property
    def weight(self) -> Tensor:
        """Rebuilt for the rare model that reads a layer's weight as well as calling it."""
        columns = self.forward(torch.eye(self.in_features))
        return (columns if self.bias is None else columns - self.bias).T


def openmp_fork() -> int | None:
    """The way into torch's OpenMP threads. A second pool would compete with them for the cores."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def compile_linears(model: PreTrainedModel, kernels: Kernels, format: Format | None) -> int:
    """Quantize to `format`, or without one narrow each matrix that 16 bits hold exactly.

    Returns the bytes that the new weights take.
    """
    num_bytes, head = 0, model.get_output_embeddings()
    for path in _text_linears(model):
        layer = model.get_submodule(path)
        assert isinstance(layer, nn.Linear)
        bias = None if layer.bias is None else layer.bias.contiguous().numpy()
        if format is None:
            matrix = _narrow(layer.weight)
        else:
            own_format = Format.INT8 if layer is head else format
            matrix = _quantize(kernels, layer.weight, own_format)
        if matrix:
            model.set_submodule(path, CompiledLinear(layer, kernels, replace(matrix, bias=bias)))
            num_bytes += matrix.weights.nbytes
    # glibc would keep the float32 weights' memory for reuse.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return num_bytes


def _text_linears(model: PreTrainedModel) -> list[str]:
    """The linear layers that text passes through. Media encoders keep their own."""
    paths = {module: path for path, module in model.named_modules() if type(module) is nn.Linear}
    called: dict[str, None] = {}

    def record(module: Any, _: object) -> None:
        called[paths[module]] = None

    with attending(attend_uncached), ExitStack() as hooks:
        for module in paths:
            hooks.enter_context(module.register_forward_pre_hook(record))
        ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
        decoder_input = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        model(ids, use_cache=False, **decoder_input)
    return list(called)


def _narrow(weight: Tensor) -> Matrix | None:
    for dtype, view in ((torch.bfloat16, torch.uint16), (torch.float16, torch.float16)):
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in weight.split(ROWS_AT_ONCE)):
            return Matrix.of_floats(weight.to(dtype).contiguous().view(view).numpy())
    return None


def _quantize(kernels: Kernels, weight: Tensor, format: Format) -> Matrix:
    source = Matrix.of_floats(weight.contiguous().numpy())
    data = np.empty(kernels.quantized_size(source, format), np.uint8)
    kernels.quantize(source, target := Matrix(data, source.shape, format))
    return target
