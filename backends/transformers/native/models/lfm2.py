"""LFM2 and its mixture: most layers mix tokens by a short, gated convolution."""

from msgspec import field

from ...weights.module import Module
from ..ops import Value, activate, convolve, linear, route
from .decoder import Decoder
from .feed_forward import mix, mlp, read_experts, router_logits


class Lfm2(Decoder, frozen=True, kw_only=True):
    rms_norm_eps: float = field(default=1e-5, name="norm_eps")
    num_experts_per_tok: int = 0
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1

    def forward(self, x: Value, w: Module) -> Value:
        for index, layer in self.layers(w):
            normed = self.norm(x, layer["operator_norm"])
            if "conv" in layer:
                x += self.convolution(normed, layer["conv"])
            else:
                x += self.attention(normed, layer["self_attn"], index)
            x += self.feed_forward(self.norm(x, layer["ffn_norm"]), layer["feed_forward"])
        return self.norm(x, w["embedding_norm"])

    def convolution(self, x: Value, w: Module) -> Value:
        before, after, x = linear(x, w["in_proj"].linear()).chunks(3)
        mixed = convolve(before * x, w["conv"].floats(), w.optional("conv.bias"))
        return linear(mixed * after, w["out_proj"].linear())

    def feed_forward(self, x: Value, w: Module) -> Value:
        if "experts" not in w:
            return mlp(x, w, "silu")
        routing = route(
            activate(router_logits(x, w["gate"]), "sigmoid"),
            self.num_experts_per_tok,
            bias=w.optional("expert_bias"),
            gains=self.routed_scaling_factor,
            eps=1e-6 if self.norm_topk_prob else None,
        )
        return mix(x, routing, read_experts(w), "silu")
