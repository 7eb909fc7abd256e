"""Gemma 1 to 3. The later two have a norm after attention and the MLP as well as before."""

from typing import ClassVar

from ...weights.module import Module
from ..ops import Graph, Value, both_ways, softcap
from .decoder import Decoder
from .feed_forward import mlp


class Gemma(Decoder, frozen=True, kw_only=True):
    hidden_activation: str | None = None
    query_pre_attn_scalar: float | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | str | None = None
    norm_offset: ClassVar[float] = 1

    def forward(self, x: Value, w: Module) -> Value:
        scale = self.query_pre_attn_scalar and self.query_pre_attn_scalar**-0.5
        # Gemma 3's config has the setting too, but its attention does not apply it.
        cap = self.attn_logit_softcapping if self.model_type == "gemma2" else None
        for index, layer in self.layers(w):
            normed = self.norm(x, layer["input_layernorm"])
            mixed = self.attention(normed, layer["self_attn"], index, scale=scale, softcap=cap)
            if self.model_type == "gemma":
                x += mixed
                x += mlp(
                    self.norm(x, layer["post_attention_layernorm"]), layer["mlp"], self.activation
                )
                continue
            x += self.norm(mixed, layer["post_attention_layernorm"])
            update = mlp(
                self.norm(x, layer["pre_feedforward_layernorm"]), layer["mlp"], self.activation
            )
            x += self.norm(update, layer["post_feedforward_layernorm"])
        return self.norm(x, w["norm"])

    def reach(self, graph: Graph, index: int) -> Value | None:
        if self.use_bidirectional_attention is True:  # EmbeddingGemma.
            return both_ways(graph, self.window(index) // 2 or None)
        return super().reach(graph, index)

    @property
    def activation(self) -> str:
        return self.hidden_activation or self.hidden_act

    def token_scale(self, hidden_size: int) -> float:
        return hidden_size**0.5

    def finish_logits(self, logits: Value) -> Value:
        return softcap(logits, self.final_logit_softcapping)
