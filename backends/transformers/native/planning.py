"""Decides where a graph's buffers lie, so that a step touches little memory."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .ops.graph import Buffer, Graph, Op, Value

IN_PLACE = {"NORM", "ADD", "MULTIPLY", "ACTIVATE", "ROTATE", "SOFTMAX"}
"""These may write over their first input."""
ROW_OPS = {*IN_PLACE, "GATHER", "ROUTE", "COMBINE", "CACHE", "ARRANGE"}
SEQUENCE_OPS = {"ATTEND", "CONVOLVE", "SCAN"}


@dataclass(frozen=True, slots=True)
class Plan:
    ops: list[Op]
    ends: dict[str, int]
    """How many of the ops each output takes."""
    slots: dict[Buffer, int]
    """The memory of each buffer but the constants. Those that are never alive together share."""
    widths: list[int]
    num_early: int
    """The first so many slots have all of a step's rows, and the others only its outputs."""


def plan(graph: Graph) -> Plan:
    # After the last op that looks back, only the rows that give an output need any more work.
    ops = graph.ops
    cut = max((index + 1 for index, op in enumerate(ops) if op.kind in SEQUENCE_OPS), default=0)
    inputs = [value for value, _ in graph.inputs.values()]
    outputs = [value for value, _ in graph.outputs.values()]
    written = _buffers([*inputs, *(op.output for op in ops[:cut])])
    needed = _buffers([*outputs, *(value for op in ops[cut:] for value in op.inputs)])
    kept = [Op("KEEP", None, (Value(graph, b, 0, b.width),)) for b in written if b in needed]
    ops = [*ops[:cut], *kept, *ops[cut:]]
    ends = {name: max(end, cut) + len(kept) for name, (_, end) in graph.outputs.items()}

    last_use = {b: index for index, op in enumerate(ops) for b in _buffers([op.output, *op.inputs])}
    for name, (value, _) in graph.outputs.items():
        last_use[value.buffer] = max(last_use[value.buffer], ends[name])
    slots, widths = _assign(ops, list(_buffers(inputs)), last_use)
    return Plan(ops, ends, slots, widths, 1 + max(slots[buffer] for buffer in written))


def _assign(
    ops: list[Op], inputs: list[Buffer], last_use: dict[Buffer, int]
) -> tuple[dict[Buffer, int], list[int]]:
    """A slot is free again only after a stage, within which rows advance at their own pace."""
    slots = {buffer: index for index, buffer in enumerate(inputs)}
    widths = [buffer.width for buffer in inputs]
    free: dict[int, list[int]] = defaultdict(list)
    dead: list[Buffer] = []
    for index, op in enumerate(ops):
        if _stage(op) != _stage(ops[index - 1]):
            while dead:
                free[dead[-1].width].append(slots[dead.pop()])
        dying = [b for b in _buffers([*op.inputs, op.output]) if last_use[b] == index]
        if op.output and op.output.buffer.constant is None and op.output.buffer not in slots:
            buffer = op.output.buffer
            first = op.inputs[0] and op.inputs[0].buffer
            if op.kind in IN_PLACE and first and first in dying and first.width == buffer.width:
                slots[buffer] = slots[first]
                dying.remove(first)
            elif free[buffer.width]:
                slots[buffer] = free[buffer.width].pop()
            else:
                slots[buffer] = len(widths)
                widths.append(buffer.width)
        dead += dying
    return slots, widths


def _stage(op: Op) -> str:
    return "rows" if op.kind in ROW_OPS else op.kind


def _buffers(values: Iterable[Value | None]) -> dict[Buffer, None]:
    """As an ordered set, without the constants."""
    return dict.fromkeys(each.buffer for each in values if each and each.buffer.constant is None)
