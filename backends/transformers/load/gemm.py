"""Matrix products on weights packed for FBGEMM, torch's x86 library for few rows at a time.

Decoding on a CPU is bound by reading the weights, so narrower weights are faster ones.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Gemm = Callable[[Tensor], Tensor]

ROWS_AT_ONCE = 4096
"""Weights are converted in slices, so that an output layer needs no second copy of itself."""
MAX_ROTATION_SIZE = 64
TINY = 1e-30
ACTIVATION_LEVELS = 63
"""Seven bits: AVX2 adds pairs of products in 16 bits, which eight would overflow."""

# torch deprecates quantized tensors, but they are the only way to hand FBGEMM its weights.
warnings.filterwarnings("ignore", ".*quantized tensor creation functions")


def is_available() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm")


def fits_float16(weight: Tensor) -> bool:
    """Whether float16 holds it to float32's own precision, as it does most 16-bit checkpoints."""
    error = sum((rows.half().float() - rows).norm() ** 2 for rows in weight.split(ROWS_AT_ONCE))
    return bool(error**0.5 <= weight.norm() * torch.finfo(torch.float32).eps / 2)


def pack_float16(weight: Tensor, bias: Tensor | None) -> Gemm:
    """Only the storage is float16. Activations and all arithmetic stay in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    linear = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: linear(x, packed)


def pack_int8(weight: Tensor, bias: Tensor | None) -> Gemm:
    """Integer weights with a scale for each output, and activations with one for each token.

    A few channels of a language model's activations dwarf the rest, which rounding would erase.
    Rotating weights and activations alike leaves the product as it is, and spreads those out.
    """
    size = min(weight.shape[1] & -weight.shape[1], MAX_ROTATION_SIZE)
    rotation = _hadamard(size)
    packed = torch.ops.quantized.linear_prepack(_quantize(weight, rotation), None)
    linear = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default

    def gemm(x: Tensor) -> Tensor:
        x = x.reshape(-1, size).mm(rotation).view_as(x)
        if x.numel() == x.shape[-1]:  # One token, whose scale FBGEMM applies at no cost.
            scale = max(torch.linalg.vector_norm(x, torch.inf).item(), TINY) / ACTIVATION_LEVELS
            output = linear(x, scale, ACTIVATION_LEVELS + 1, packed)
            return output if bias is None else output.add_(bias)
        scales = x.abs().amax(-1, keepdim=True).clamp_min_(TINY)
        output = linear(x.div_(scales), 1 / ACTIVATION_LEVELS, ACTIVATION_LEVELS + 1, packed)
        return output.mul_(scales) if bias is None else bias.addcmul(output, scales)

    return gemm


def _quantize(weight: Tensor, rotation: Tensor) -> Tensor:
    integers, scales = [], []
    for rows in weight.split(ROWS_AT_ONCE):
        rotated = rows.reshape(-1, len(rotation)).mm(rotation).view_as(rows)
        scales.append(rotated.abs().amax(1).clamp_min(TINY) / 127)
        integers.append((rotated / scales[-1][:, None]).round().to(torch.int8))
    zero_points = torch.zeros(len(weight), dtype=torch.long)
    return torch.ops.aten._make_per_channel_quantized_tensor(
        torch.cat(integers), torch.cat(scales).double(), zero_points, 0
    )


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / size**0.5
