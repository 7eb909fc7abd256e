"""Matrix products: by one matrix for all rows, or by a few that each row chooses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...weights.lora import Lora
from ...weights.matrix import Matrix
from ...weights.module import Linear
from ...weights.tensor import Array, Unavailable
from .graph import Op, Value, divide, require
from .rows import gather

MAX_IDS = 4096
"""The kernels keep a number for each expert on the stack."""
PLACE_WIDTH = 4


@dataclass(frozen=True, slots=True)
class Routing:
    """Which matrix each of a row's slots goes through, and how much its answer counts."""

    places: Value
    weights: Value | None
    num_ids: int

    @property
    def num_slots(self) -> int:
        return self.places.width // PLACE_WIDTH


def linear(x: Value, layer: Linear, *, min_bits: int = 4) -> Value:
    """`min_bits` spares a layer whose errors count most: 8 for a head, and 16 for a router."""
    return linears([(x, [layer])], min_bits=min_bits)[0]


def linears(
    products: Sequence[tuple[Value, Sequence[Linear]]], *, min_bits: int = 4
) -> list[Value]:
    """Each input times each of its layers, all in one job."""
    graph, pending = products[0][0].graph, []
    for x, layers in products:
        _measure(x, layers[0])
        operands: dict[object, Value] = {}
        for layer, matrix in zip(layers, graph.store.load(layers, min_bits=min_bits), strict=True):
            pending.append((_arrange(x, layer, matrix, operands), matrix))
    outputs = [graph.add("MATMUL", m.shape[0], operand, matrices=[m]) for operand, m in pending]
    loras = ((x, layer.lora) for x, layers in products for layer in layers)
    return [_adapt(x, y, lora) if lora else y for (x, lora), y in zip(loras, outputs, strict=True)]


def route(
    scores: Value,
    count: int,
    *,
    bias: Array | None = None,
    gains: Array | float = 1,
    eps: float | None = 0,
    num_groups: int = 1,
    num_top_groups: int = 1,
) -> Routing:
    """The `count` experts that score best with `bias` added, within the best groups.

    A weight is a score times its gain, over the scores' sum plus `eps`, unless that is None.
    """
    size = divide(scores.width, num_groups)
    fits = 0 < count <= num_top_groups * size <= scores.width <= MAX_IDS
    require(fits and (size > 1 or num_top_groups == num_groups), "route", scores.width, count)
    require(np.size(gains) in (1, scores.width), "route", scores.width, np.size(gains))
    inputs = scores, scores if bias is None else scores + bias
    ids, weights = scores.graph.add(
        *("ROUTE", 2 * count, *inputs, scores.graph.constant(np.resize(gains, scores.width))),
        num_groups=num_groups,
        num_top_groups=num_top_groups,
        is_normalized=eps is not None,
        eps=eps or 0,
    ).chunks(2)
    return group(ids, scores.width, weights)


def group(ids: Value, num_ids: int, weights: Value | None = None) -> Routing:
    """A slot for each of a row's ids, which are below `num_ids`. That of -1 stays empty."""
    require(0 < num_ids <= MAX_IDS, "group", num_ids)
    places = ids.graph.add("GROUP", PLACE_WIDTH * ids.width, ids, num_ids=num_ids)
    return Routing(places, weights, num_ids)


def linear_by_slot(
    x: Value,
    routing: Routing,
    *stacks: Sequence[Linear],
    is_sorted: bool = False,
    min_bits: int = 4,
) -> list[Value]:
    """For each stack, every slot times the layer of its id, in one job. A layer is read once.

    The results are sorted by id, until `combine`. So is `x` if it comes from such a result.
    """
    graph, count, pending = x.graph, routing.num_ids, []
    if not is_sorted:  # Otherwise a channel means something else to each expert.
        _measure(x, stacks[0][0])
    require(all(len(stack) == count for stack in stacks), "experts", count, len(stacks[0]))
    loaded = graph.store.load([layer for stack in stacks for layer in stack], min_bits=min_bits)
    operands: dict[object, Value] = {}
    for index, stack in enumerate(stacks):
        matrices = loaded[index * count : (index + 1) * count]
        if len({(matrix.shape, matrix.format) for matrix in matrices}) > 1:
            raise Unavailable(f"the experts beside {stack[0].weight.name} differ in shape or type")
        pending.append((_arrange(x, stack[0], matrices[0], operands, routing, is_sorted), matrices))
    places, slots = routing.places, routing.num_slots
    return [
        graph.add("MATMUL", slots * m[0].shape[0], operand, places, matrices=m, num_ids=count)
        for operand, m in pending
    ]


def combine(x: Value, routing: Routing) -> Value:
    """The weighted sum of each row's slots."""
    require(x.width == x.buffer.width, "combine", x.width, x.buffer.width)
    width = divide(x.width, routing.num_slots)
    return x.graph.add("COMBINE", width, x, routing.places, routing.weights)


def _adapt(x: Value, y: Value, lora: Lora) -> Value:
    """Adapters are a mixture of thin experts, in which a row's request does the routing."""
    graph, count = x.graph, len(lora.adapters)
    ids = graph.input(
        ("adapters", lora.adapters),
        count,
        lambda tokens: tokens.by_row([lora.choose(span.adapter) for span in tokens.spans]),
    )
    routing = group(ids, count)
    (thin,) = linear_by_slot(x, routing, [*map(Linear, lora.a)], min_bits=16)
    (wide,) = linear_by_slot(thin, routing, [*map(Linear, lora.b)], is_sorted=True, min_bits=16)
    graph.num_adapted[lora.module] += y.width
    return y + combine(wide, routing)


def _arrange(
    x: Value,
    layer: Linear,
    matrix: Matrix,
    operands: dict[object, Value],
    routing: Routing | None = None,
    is_sorted: bool = False,
) -> Value:
    """`x` as the matrix wants it. Matrices that want the same share one of `operands`."""
    num_slots, columns = routing.num_slots if routing else 1, layer.weight.columns
    num_copies = num_slots if is_sorted else 1
    if x.width != num_copies * matrix.shape[1]:
        raise layer.weight.misshapen()
    key = matrix.format, id(matrix.input_scale), None if columns is None else columns.tobytes()
    if key not in operands:
        if columns is not None:
            x = gather(x, np.arange(x.width).reshape(num_copies, -1)[:, columns])
        width = num_slots * x.graph.library.operand_width(matrix.shape[1], matrix.format)
        places = routing and routing.places
        operands[key] = x.graph.add(
            "ARRANGE", width, x, places, matrices=[matrix], is_sorted=is_sorted
        )
    return operands[key]


def _measure(x: Value, layer: Linear) -> None:
    if (energies := x.graph.energies) is not None and layer.weight.columns is None:
        total = x.graph.constant(np.zeros(x.width))
        assert total.buffer.constant is not None
        energies[layer.weight.name] = total.buffer.constant
        x.graph.ops.append(Op("MEASURE", total, (x,)))
