"""Llama, and the many families that differ from it in a norm, a bias or a mixture of experts."""

import numpy as np

from ...weights.module import Module
from ...weights.tensor import Array
from ..ops import Rope, Tokens, Value
from .decoder import Decoder
from .feed_forward import mix, mlp, read_experts, route_by_softmax


class Llama(Decoder, frozen=True, kw_only=True):
    num_experts_per_tok: int = 0
    norm_topk_prob: bool = True
    no_rope_layers: list[int] | None = None
    """SmolLM3's. Despite the name, it has a 1 for each layer with RoPE."""
    deepstack_depth: int = 0
    """Qwen3-VL adds more of its tower's output after each of this many first layers."""

    def forward(self, x: Value, w: Module) -> Value:
        for index, layer in self.layers(w):
            x += self.attention(self.norm(x, layer["input_layernorm"]), layer["self_attn"], index)
            normed = self.norm(x, layer["post_attention_layernorm"])
            x += self.feed_forward(normed, layer["mlp", "block_sparse_moe"])
            if index < self.deepstack_depth:
                x += _deepstack(x, 1 + index)
        return self.norm(x, w["norm"])

    def feed_forward(self, x: Value, w: Module) -> Value:
        if "experts" not in w:
            return mlp(x, w, self.hidden_act)
        count, is_normalized = self.num_experts_per_tok, self.norm_topk_prob
        routing = route_by_softmax(x, w["gate"], count, is_normalized=is_normalized)
        return mix(x, routing, read_experts(w), self.hidden_act)

    def rope(self, index: int) -> Rope | None:
        has_rope = not self.no_rope_layers or self.no_rope_layers[index]
        return super().rope(index) if has_rope else None


def _deepstack(x: Value, depth: int) -> Value:
    def features(tokens: Tokens) -> Array:
        rows = np.zeros((len(tokens.ids), x.width), np.float32)
        for places, encoding in tokens.media():
            rows[places] = encoding[depth]
        return rows

    return x.graph.input(("deepstack", depth), x.width, features)
