"""GLM-4-MoE: Llama with the shared experts and the grouped router that DeepSeek V3 brought."""

from ...weights.module import Module
from ..ops import Routing, Value, activate, route
from .feed_forward import mix, mlp, read_experts, router_logits
from .llama import Llama


class Glm4Moe(Llama, frozen=True, kw_only=True):
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1

    def feed_forward(self, x: Value, w: Module) -> Value:
        if "experts" not in w:
            return mlp(x, w, self.hidden_act)
        routed = mix(x, self.route(x, w["gate"]), read_experts(w), self.hidden_act)
        return routed + mlp(x, w["shared_experts"], self.hidden_act)

    def route(self, x: Value, w: Module) -> Routing:
        return route(
            activate(router_logits(x, w), "sigmoid"),
            self.num_experts_per_tok,
            bias=w.optional("e_score_correction_bias"),
            gains=self.routed_scaling_factor,
            eps=1e-20 if self.norm_topk_prob else None,
            num_groups=self.n_group,
            num_top_groups=self.topk_group,
        )
