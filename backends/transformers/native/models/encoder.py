"""What all encoders have: LayerNorm, attention both ways, and a classifier for their tasks.

A family is written as `decoder.py` describes.
"""

from msgspec import Struct

from .....common.config.schema import PoolingMode
from ...weights.module import Module
from ...weights.tensor import Unavailable
from ..ops import Graph, Rope, Value, attend, both_ways, linear, linears, norm, rotate, write_cache


class Encoder(Struct, frozen=True, kw_only=True):
    model_type: str
    num_hidden_layers: int
    num_attention_heads: int
    layer_norm_eps: float = 1e-12
    ropes: dict[str, Rope] = {}
    """By layer type, or under "" if all layers have the same."""
    rope_switch: int | None = None
    classifier_pooling: PoolingMode = "cls"
    """How a text's states become the one that `classify` takes."""

    def states(self, graph: Graph, checkpoint: Module) -> Value:
        """Write the model into `graph`, up to the last hidden states."""
        return self.forward(graph, self.body(checkpoint))

    def forward(self, graph: Graph, w: Module) -> Value:
        raise NotImplementedError

    def classify(self, x: Value, checkpoint: Module, *, per_token: bool) -> Value:
        """From states to the logits of the labels."""
        raise Unavailable(f"the compiled step has no classifier for {self.model_type} models")

    def body(self, checkpoint: Module) -> Module:
        """The model without its head, which a checkpoint may or may not have put around it."""
        names = self.model_type, "roberta", "model"
        return next((checkpoint[name] for name in names if name in checkpoint), checkpoint)

    def table(self, checkpoint: Module) -> Module:
        """The embeddings of the tokens."""
        return self.body(checkpoint)["embeddings"]["word_embeddings", "tok_embeddings"]

    def norm(self, x: Value, w: Module) -> Value:
        # The first BERT checkpoints have TensorFlow's names.
        weight, bias = ("gamma", "beta") if "gamma" in w else ("weight", "bias")
        return norm(
            x, w.floats(weight), self.layer_norm_eps, bias=w.optional(bias), is_centered=True
        )

    def project(self, x: Value, w: Module) -> tuple[Value, Value, Value]:
        if "Wqkv" in w:
            q, k, v = linear(x, w["Wqkv"].linear()).chunks(3)
        else:
            q, k, v = linears([(x, w.linears("query", "key", "value"))])
        return q, k, v

    def attend(
        self, q: Value, k: Value, v: Value, rope: Rope | None = None, radius: int | None = None
    ) -> Value:
        size = q.chunks(self.num_attention_heads)[0].width
        q, k = rotate(q, rope, size), rotate(k, rope, size)
        cache = write_cache(k, v, self.num_attention_heads)
        return attend(q, cache, size**-0.5, reach=both_ways(q.graph, radius))
