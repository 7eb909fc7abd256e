"""Laguna: a mixture whose layers differ in their heads, with a gate on each head's attention."""

import numpy as np

from ...weights.module import Module
from ..ops import Value, activate, gather, linear, route, softcap
from .feed_forward import mix, mlp, read_experts, router_logits
from .llama import Llama


class Laguna(Llama, frozen=True, kw_only=True):
    moe_routed_scaling_factor: float = 1
    moe_router_logit_softcapping: float = 0

    def attention(self, x: Value, w: Module, index: int, **options: float | None) -> Value:
        gate = activate(linear(x, w["g_proj"].linear(), min_bits=8), "softplus")
        mixed = self.attend(*self.project(x, w), w, index)
        # The gate has a number for each head, or for each of its channels.
        gate = gather(gate, np.arange(gate.width).repeat(mixed.width // gate.width))
        return linear(mixed * gate, w["o_proj"].linear())

    def feed_forward(self, x: Value, w: Module) -> Value:
        if "experts" not in w:
            return mlp(x, w, self.hidden_act)
        logits = softcap(router_logits(x, w["gate"]), self.moe_router_logit_softcapping)
        routing = route(
            activate(logits, "sigmoid"),
            self.num_experts_per_tok,
            bias=w.floats("experts.e_score_correction_bias"),
            gains=self.moe_routed_scaling_factor,
        )
        routed = mix(x, routing, read_experts(w), self.hidden_act)
        return routed + mlp(x, w["shared_expert", "shared_experts"], self.hidden_act)
