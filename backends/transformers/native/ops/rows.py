"""Ops within one row."""

from collections.abc import Callable, Sequence

import numpy as np

from ...weights.tensor import Array, Tensor, Unavailable
from .graph import Graph, Op, Tokens, Value, divide, require

FUNCTIONS = {
    **dict.fromkeys(("silu", "swish"), "SILU"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "GELU_TANH"),
    **{name: name.upper() for name in ("gelu", "relu2", "sigmoid", "softplus", "exp")},
}
"""By transformers' names."""


def look_up(graph: Graph, table: Tensor, indices: Callable[[Tokens], Array]) -> Value:
    """For each token, a row of the table."""
    require(len(table.shape) == 2, "a table", *table.shape)
    return graph.input(table, table.shape[1], lambda tokens: table.floats(indices(tokens)))


def norm(
    x: Value,
    weight: Array | None,
    eps: float,
    *,
    bias: Array | None = None,
    is_centered: bool = False,
    head_size: int | None = None,
) -> Value:
    """RMSNorm, or LayerNorm if it is centered, of each head. A head is as wide as the weight."""
    size = head_size or (x.width if weight is None else weight.size)
    divide(x.width, size)
    constants = [None if each is None else x.graph.constant(each) for each in (weight, bias)]
    require(all(each.width == size for each in constants if each), "norm", x.width, size)
    return x.graph.add(
        "NORM", x.width, x, *constants, head_size=size, eps=eps, is_centered=is_centered
    )


def activate(x: Value, name: str) -> Value:
    if name not in FUNCTIONS:
        raise Unavailable(f"its activation is {name}")
    return x.graph.add("ACTIVATE", x.width, x, function=FUNCTIONS[name])


def softcap(x: Value, cap: float | None) -> Value:
    return x.graph.add("ACTIVATE", x.width, x, function="SOFTCAP", high=cap) if cap else x


def tanh(x: Value) -> Value:
    return softcap(x, 1)


def clamp(x: Value, low: float, high: float) -> Value:
    return x.graph.add("ACTIVATE", x.width, x, function="CLAMP", low=low, high=high)


def softmax(x: Value) -> Value:
    return x.graph.add("SOFTMAX", x.width, x)


def gather(x: Value, columns: Array) -> Value:
    indices = x.graph.constant(columns, np.int32)
    require(0 <= columns.min() <= columns.max() < x.width, "gather", x.width, columns.max())
    return x.graph.add("GATHER", indices.width, x, indices)


def concatenate(parts: Sequence[Value]) -> Value:
    graph = parts[0].graph
    whole = graph.buffer(sum(part.width for part in parts))
    places = whole.split([part.width for part in parts])
    graph.ops += [Op("GATHER", to, (part,)) for to, part in zip(places, parts, strict=True)]
    return whole
