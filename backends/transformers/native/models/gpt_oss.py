"""gpt-oss: Llama with attention sinks, and experts that have biases and a clamped gate."""

import math

from ...weights.module import Linear, Module
from ...weights.safetensors import join_mxfp4
from ..ops import Value, activate, clamp
from .feed_forward import Mlp, mix, read_experts, route_by_softmax
from .llama import Llama


class GptOss(Llama, frozen=True, kw_only=True):
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7

    def feed_forward(self, x: Value, w: Module) -> Value:
        routing = route_by_softmax(x, w["router"], self.num_experts_per_tok)
        experts = _read_fused(w["experts"]) if "experts.down_proj_bias" in w else read_experts(w)
        return mix(x, routing, experts, self.swiglu)

    def swiglu(self, gate: Value, up: Value) -> Value:
        gate = clamp(gate, -math.inf, self.swiglu_limit)
        up = clamp(up, -self.swiglu_limit, self.swiglu_limit)
        return (up + 1) * (activate(gate * self.swiglu_alpha, "sigmoid") * gate)


def _read_fused(w: Module) -> list[Mlp]:
    """The gate's rows alternate with the up projection's."""

    def read(name: str, index: int) -> Linear:
        if name in w:
            weight = w.tensor(name)[index].transposed()
        else:
            weight = join_mxfp4(
                w.tensor(f"{name}_blocks")[index], w.tensor(f"{name}_scales")[index]
            )
        return Linear(weight, w.tensor(f"{name}_bias")[index])

    indices = range(w.tensor("down_proj_bias").shape[0])
    pairs = ((read("gate_up_proj", index), read("down_proj", index)) for index in indices)
    return [[gate_up[::2], gate_up[1::2], down] for gate_up, down in pairs]
