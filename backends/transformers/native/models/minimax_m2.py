"""MiniMax-M2: Mixtral with a sigmoid router, and one norm over all heads of queries or keys."""

from ...weights.module import Module
from ..ops import Value, activate, route
from .feed_forward import mix, read_experts, router_logits
from .llama import Llama


class MiniMaxM2(Llama, frozen=True, kw_only=True):
    def feed_forward(self, x: Value, w: Module) -> Value:
        scores = activate(router_logits(x, w["gate"]), "sigmoid")
        routing = route(scores, self.num_experts_per_tok, bias=w.floats("e_score_correction_bias"))
        return mix(x, routing, read_experts(w), self.hidden_act)
