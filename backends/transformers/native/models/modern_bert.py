"""ModernBERT: a norm before each block, RoPE, a gated MLP, and a window in most layers."""

from msgspec import field

from ...weights.module import Module
from ..ops import Graph, Value, activate, linear, look_up
from .encoder import Encoder


class ModernBert(Encoder, frozen=True, kw_only=True):
    layer_norm_eps: float = field(default=1e-5, name="norm_eps")
    layer_types: list[str]
    local_attention: int
    """The width of the window, of which half lies on each side of a token."""
    hidden_activation: str = "gelu"
    classifier_activation: str = "gelu"

    def forward(self, graph: Graph, w: Module) -> Value:
        x = look_up(graph, w["embeddings.tok_embeddings"].tensor(), lambda tokens: tokens.ids)
        x = self.norm(x, w["embeddings.norm"])
        for index, kind in enumerate(self.layer_types):
            layer = w[f"layers.{index}"]
            normed = self.norm(x, layer["attn_norm"]) if index else x
            q, k, v = self.project(normed, layer["attn"])
            radius = self.local_attention // 2 if kind == "sliding_attention" else None
            x += linear(self.attend(q, k, v, self.ropes[kind], radius), layer["attn.Wo"].linear())
            gate, up = linear(self.norm(x, layer["mlp_norm"]), layer["mlp.Wi"].linear()).chunks(2)
            x += linear(activate(gate, self.hidden_activation) * up, layer["mlp.Wo"].linear())
        return self.norm(x, w["final_norm"])

    def classify(self, x: Value, checkpoint: Module, *, per_token: bool) -> Value:
        x = activate(linear(x, checkpoint["head.dense"].linear()), self.classifier_activation)
        return linear(self.norm(x, checkpoint["head.norm"]), checkpoint["classifier"].linear())
