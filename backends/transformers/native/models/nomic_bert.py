"""Nomic's BERT, which has RoPE in place of a table of positions, and a gated MLP."""

from ...weights.module import Module
from ..ops import Graph, Tokens, Value, activate, linear, linears, look_up
from .encoder import Encoder


class NomicBert(Encoder, frozen=True, kw_only=True):
    hidden_act: str = "silu"

    def forward(self, graph: Graph, w: Module) -> Value:
        x = look_up(graph, w["embeddings.word_embeddings"].tensor(), lambda tokens: tokens.ids)
        x += look_up(graph, w["embeddings.token_type_embeddings"].tensor(), Tokens.segment_ids)
        x = self.norm(x, w["emb_ln"])
        for index in range(self.num_hidden_layers):
            layer = w[f"encoder.layers.{index}"]
            mixed = self.attend(*self.project(x, layer["attn"]), self.ropes[""])
            x = self.norm(x + linear(mixed, layer["attn.out_proj"].linear()), layer["norm1"])
            up, gate = linears([(x, layer["mlp"].linears("fc11", "fc12"))])
            update = linear(activate(gate, self.hidden_act) * up, layer["mlp.fc2"].linear())
            x = self.norm(x + update, layer["norm2"])
        return x
