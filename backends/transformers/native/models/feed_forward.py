"""MLPs and mixtures of them, however a checkpoint spells their weights."""

from collections.abc import Callable
from itertools import count, takewhile

from ...weights.module import Linear, Module
from ..ops import Routing, Value, activate, combine, linear, linear_by_slot, linears, route, softmax

Mlp = list[Linear]
"""The gate, the up and the down projection, or without a gate the last two."""
Activation = str | Callable[[Value, Value], Value]
"""A name, or a function of the gate's output and the up projection's."""


def mlp(x: Value, w: Module, activation: Activation) -> Value:
    *first, down = read_mlp(w)
    return linear(_activate(linears([(x, first)]), activation), down)


def mix(x: Value, routing: Routing, experts: list[Mlp], activation: Activation) -> Value:
    *first, down = zip(*experts, strict=True)
    inner = _activate(linear_by_slot(x, routing, *first), activation)
    (answers,) = linear_by_slot(inner, routing, down, is_sorted=True)
    return combine(answers, routing)


def router_logits(x: Value, w: Module) -> Value:
    """A small error here sends a token to another expert, so it is never quantized."""
    return linear(x, w.linear(), min_bits=16)


def route_by_softmax(x: Value, w: Module, count: int, *, is_normalized: bool = True) -> Routing:
    return route(softmax(router_logits(x, w)), count, eps=0 if is_normalized else None)


def read_mlp(w: Module) -> Mlp:
    down = w["down_proj", "w2", "output_linear", "fc2"].linear()
    if "gate_up_proj" in w or "input_linear" in w:
        return [*w["gate_up_proj", "input_linear"].linear().halves(), down]
    up = w["up_proj", "w3", "fc1"].linear()
    return (
        [w["gate_proj", "w1"].linear(), up, down] if "gate_proj" in w or "w1" in w else [up, down]
    )


def read_experts(w: Module) -> list[Mlp]:
    """A checkpoint has a module for each expert, or tensors that stack them all."""
    if "experts.0" in w:
        names = takewhile(w.__contains__, (f"experts.{index}" for index in count()))
        return [read_mlp(w[name]) for name in names]
    if "experts.up_proj.weight" in w:
        stacks = read_mlp(w["experts"])
        return [[each[index] for each in stacks] for index in range(stacks[0].weight.shape[0])]
    if "input_linear" in w:
        gate_up, down = w.linears("input_linear", "output_linear")
    else:
        gate_up, down = (Linear(w.tensor(f"experts.{name}_proj")) for name in ("gate_up", "down"))
    return [[*gate_up[index].halves(), down[index]] for index in range(down.weight.shape[0])]


def _activate(outputs: list[Value], activation: Activation) -> Value:
    if not isinstance(activation, str):
        return activation(*outputs)
    first = activate(outputs[0], activation)
    return first * outputs[1] if len(outputs) > 1 else first
