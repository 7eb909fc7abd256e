"""The Triton kernels of a fused decoder layer. `hf/paged/fused_layer.py` holds their reference.

Even inside a CUDA graph a kernel costs about two microseconds, however little it does. So one
token's matrix products also do the norm, the gate and the residual sum that lie around them.
"""

# Triton reads a kernel's annotations as its own types, and checks its body itself.
# ruff: noqa: ANN001, ANN202
# pyright: reportArgumentType=false, reportIndexIssue=false, reportOperatorIssue=false

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, nn

ROWS = 4
"""Of a matrix, for each program."""
TILE = 1024
WARPS = 4


def project_token(
    x: Tensor,
    linear: nn.Linear,
    *,
    norm: Any = None,
    is_gated: bool = False,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`residual + scale * gate(linear(norm(x)))` for one token, with whichever parts are given."""
    num_outputs = linear.out_features // (1 + is_gated)
    output = x.new_empty(1, 1, num_outputs)
    gains, eps = (norm.weight, norm.variance_epsilon) if norm else (None, 0.0)
    _project_token[(triton.cdiv(num_outputs, ROWS),)](
        *(x.contiguous(), gains, linear.weight, linear.bias, residual, output, eps, scale),
        HEIGHT=num_outputs,
        WIDTH=linear.in_features,
        IS_GATED=is_gated,
        ROWS=ROWS,
        TILE=min(TILE // (1 + is_gated), triton.next_power_of_2(linear.in_features)),
        num_warps=WARPS,  # pyright: ignore[reportCallIssue]
    )
    return output


def rotate_heads(
    heads: Tensor, counts: list[int], norms: tuple[Any, Any], angles: tuple[Tensor, Tensor] | None
) -> None:
    """Apply their norms and RoPE to the queries and keys in [1, tokens, heads, dim], in place."""
    _, num_tokens, num_heads, dim = heads.shape
    query_gains, key_gains = (norm.weight if norm else None for norm in norms)
    cos, sin = (each.contiguous() for each in angles) if angles else (None, None)
    _rotate_heads[num_tokens, triton.cdiv(sum(counts), 8)](
        *(heads, query_gains, key_gains, cos, sin, norms[0].variance_epsilon if norms[0] else 0.0),
        NUM_QUERIES=counts[0],
        NUM_ROTATED=sum(counts),
        NUM_HEADS=num_heads,
        HALF=dim // 2,
        PADDED_HALF=triton.next_power_of_2(dim // 2),
        ROWS=8,
    )


def gate(x: Tensor) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    _, num_tokens, width = x.shape
    output = x.new_empty(1, num_tokens, width // 2)
    _gate[num_tokens, triton.cdiv(width // 2, TILE)](x, output, width // 2, TILE)
    return output


@triton.jit
def _project_token(
    inputs,
    gains,
    weights,
    biases,
    residuals,
    outputs,
    eps,
    scale,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_GATED: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    # Rows past the end repeat the last one, which spares the loop a mask.
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), HEIGHT - 1)
    squares = tl.zeros([1, TILE], tl.float32)
    sums, ups = tl.zeros([ROWS, TILE], tl.float32), tl.zeros([ROWS, TILE], tl.float32)
    for start in range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)[None, :]
        is_column = columns < WIDTH
        x = tl.load(inputs + columns, is_column, other=0.0).to(tl.float32)
        if gains is not None:
            squares += x * x
            x *= tl.load(gains + columns, is_column, other=0.0).to(tl.float32)
        cells = weights + rows[:, None] * WIDTH + columns
        sums += x * tl.load(cells, is_column, other=0.0, eviction_policy="evict_first")
        if IS_GATED:
            cells += HEIGHT * WIDTH
            ups += x * tl.load(cells, is_column, other=0.0, eviction_policy="evict_first")

    # The norm divides every input by one number, so it can divide the sums instead.
    factor = 1.0 if gains is None else tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    output = tl.sum(sums, 1) * factor
    if biases is not None:
        output += tl.load(biases + rows)
    if IS_GATED:
        up = tl.sum(ups, 1) * factor
        if biases is not None:
            up += tl.load(biases + HEIGHT + rows)
        output *= up / (1 + tl.exp(-output))
    if residuals is not None:
        output = tl.load(residuals + rows) + scale * output
    tl.store(outputs + rows, output.to(outputs.dtype.element_ty))


@triton.jit
def _rotate_heads(
    heads,
    query_gains,
    key_gains,
    cosines,
    sines,
    eps,
    NUM_QUERIES: tl.constexpr,
    NUM_ROTATED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ROWS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    is_real = (rows < NUM_ROTATED) & (dims < HALF)
    cells = heads + (token * NUM_HEADS + rows) * 2 * HALF + dims
    low, high = _load_halves(cells, is_real, HALF)
    if query_gains is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        query_low, query_high = _load_halves(query_gains + dims, dims < HALF, HALF)
        key_low, key_high = _load_halves(key_gains + dims, dims < HALF, HALF)
        low *= factor * tl.where(rows < NUM_QUERIES, query_low, key_low)
        high *= factor * tl.where(rows < NUM_QUERIES, query_high, key_high)
    if cosines is not None:
        cos_low, cos_high = _load_halves(cosines + token * 2 * HALF + dims, dims < HALF, HALF)
        sin_low, sin_high = _load_halves(sines + token * 2 * HALF + dims, dims < HALF, HALF)
        low, high = low * cos_low - high * sin_low, high * cos_high + low * sin_high
    tl.store(cells, low.to(heads.dtype.element_ty), is_real)
    tl.store(cells + HALF, high.to(heads.dtype.element_ty), is_real)


@triton.jit
def _gate(inputs, outputs, HALF: tl.constexpr, TILE: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x, up = _load_halves(inputs + token * 2 * HALF + columns, columns < HALF, HALF)
    output = x * up / (1 + tl.exp(-x))
    tl.store(outputs + token * HALF + columns, output.to(outputs.dtype.element_ty), columns < HALF)


@triton.jit
def _load_halves(cells, mask, HALF: tl.constexpr):
    low, high = tl.load(cells, mask, other=0.0), tl.load(cells + HALF, mask, other=0.0)
    return low.to(tl.float32), high.to(tl.float32)
