"""Qwen3.5 and Qwen3-Next: gated DeltaNet in most layers, and gated attention in the others."""

from typing import ClassVar

import numpy as np

from ...weights.module import Module
from ..ops import Value, activate, convolve, gather, linear, linears, norm, scan
from .feed_forward import mlp, router_logits
from .llama import Llama
from .mamba2 import decay

L2_EPS = 1e-6


class Qwen35(Llama, frozen=True, kw_only=True):
    linear_num_key_heads: int
    linear_key_head_dim: int
    norm_offset: ClassVar[float] = 1

    def forward(self, x: Value, w: Module) -> Value:
        for index, layer in self.layers(w):
            normed = self.norm(x, layer["input_layernorm"])
            if "linear_attn" in layer:
                x += self.delta_net(normed, layer["linear_attn"])
            else:
                x += self.gated_attention(normed, layer["self_attn"], index)
            x += self.feed_forward(self.norm(x, layer["post_attention_layernorm"]), layer["mlp"])
        return self.norm(x, w["norm"])

    def gated_attention(self, x: Value, w: Module, index: int) -> Value:
        both, k, v = self.project(x, w)
        q, gate = _ungroup(both, self.num_attention_heads, [1, 1]).chunks(2)
        mixed = self.attend(q, k, v, w, index) * activate(gate, "sigmoid")
        return linear(mixed, w["o_proj"].linear())

    def delta_net(self, x: Value, w: Module) -> Value:
        size, num_heads = self.linear_key_head_dim, self.linear_num_key_heads
        key_width, value_width = num_heads * size, w["out_proj"].tensor().shape[-1]
        if "in_proj_qkvz" in w:
            shares = [key_width, key_width, value_width, value_width]
            fused = _ungroup(linear(x, w["in_proj_qkvz"].linear()), num_heads, shares)
            qkv, gate = fused.split([sum(shares[:3]), value_width])
        else:
            qkv, gate = linears([(x, w.linears("in_proj_qkv", "in_proj_z"))])
        if "in_proj_ba" in w:
            b, a = _ungroup(
                linear(x, w["in_proj_ba"].linear(), min_bits=16), num_heads, [1, 1]
            ).chunks(2)
        else:
            b, a = linears([(x, w.linears("in_proj_b", "in_proj_a"))], min_bits=16)
        qkv = activate(convolve(qkv, w["conv1d"].floats()), self.hidden_act)
        q, k, v = qkv.split([key_width, key_width, value_width])
        # Keys have a length of 1, and queries of 1 / sqrt(size).
        q, k = (
            norm(y, np.full(size, size**power), L2_EPS / size)
            for y, power in ((q, -1.0), (k, -0.5))
        )
        decays = decay(activate(a + w.floats("dt_bias"), "softplus"), w)
        y = scan(q, k, v, decays, activate(b, "sigmoid"), size, is_delta=True)
        y = norm(y, w["norm"].floats(), self.rms_norm_eps) * activate(gate, "silu")
        return linear(y, w["out_proj"].linear())

    def feed_forward(self, x: Value, w: Module) -> Value:
        routed = super().feed_forward(x, w)
        if "shared_expert" not in w:
            return routed
        gate = activate(router_logits(x, w["shared_expert_gate"]), "sigmoid")
        return routed + mlp(x, w["shared_expert"], self.hidden_act) * gate


def _ungroup(x: Value, num_heads: int, shares: list[int]) -> Value:
    """Each head has some of every part, in these proportions. This puts each part together."""
    size = x.chunks(num_heads)[0].width
    parts = np.split(
        np.arange(x.width).reshape(-1, size), np.cumsum(shares[:-1]) * size // sum(shares), axis=1
    )
    return gather(x, np.concatenate([part.ravel() for part in parts]))
