"""Phi-1 and Phi-2, whose attention and MLP read the same LayerNorm."""

from ...weights.module import Module
from ..ops import Value, norm
from .decoder import Decoder
from .feed_forward import mlp


class Phi(Decoder, frozen=True, kw_only=True):
    layer_norm_eps: float

    def forward(self, x: Value, w: Module) -> Value:
        for index, layer in self.layers(w):
            normed = self.norm(x, layer["input_layernorm"])
            x += self.attention(normed, layer["self_attn"], index)
            x += mlp(normed, layer["mlp"], self.hidden_act)
        return self.norm(x, w["final_layernorm"])

    def norm(self, x: Value, w: Module) -> Value:
        return norm(x, w.floats(), self.layer_norm_eps, bias=w.floats("bias"), is_centered=True)
