"""Granite: Llama with four multipliers. Its layers may have Mamba-2, experts and a shared MLP."""

import math

from ...weights.module import Module
from ..ops import Value
from .decoder import Decoder
from .feed_forward import mix, mlp, read_experts, route_by_softmax
from .mamba2 import mamba2


class Granite(Decoder, frozen=True, kw_only=True):
    embedding_multiplier: float = 1
    attention_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: float = 1
    num_experts_per_tok: int | None = None
    mamba_n_groups: int = 1
    mamba_d_state: int = 0
    time_step_limit: tuple[float, float] = (0, math.inf)

    def forward(self, x: Value, w: Module) -> Value:
        x *= self.embedding_multiplier
        for index, layer in self.layers(w):
            mixed = self.mixer(self.norm(x, layer["input_layernorm"]), layer, index)
            x += mixed * self.residual_multiplier
            update = self.feed_forward(self.norm(x, layer["post_attention_layernorm"]), layer)
            x += update * self.residual_multiplier
        return self.norm(x, w["norm"])

    def mixer(self, x: Value, w: Module, index: int) -> Value:
        if "mamba" not in w:
            return self.attention(x, w["self_attn"], index, scale=self.attention_multiplier)
        return mamba2(
            x,
            w["mamba"],
            num_groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            step_limits=self.time_step_limit,
            activation=self.hidden_act,
            eps=self.rms_norm_eps,
        )

    def feed_forward(self, x: Value, w: Module) -> Value:
        if "block_sparse_moe" not in w:
            return mlp(x, w["mlp", "shared_mlp"], self.hidden_act)
        moe = w["block_sparse_moe"]
        routing = route_by_softmax(x, moe["router.layer", "router"], self.num_experts_per_tok or 0)
        routed = mix(x, routing, read_experts(moe), self.hidden_act)
        return routed + mlp(x, w["shared_mlp"], self.hidden_act) if "shared_mlp" in w else routed

    def finish_logits(self, logits: Value) -> Value:
        return logits * (1 / self.logits_scaling)
