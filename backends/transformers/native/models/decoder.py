"""What all decoders have: embeddings, norms, attention and a head.

A family is a description, whose fields have the names of transformers' config, and a method that
writes its ops. Sizes that a tensor's shape gives are not in the description, and neither are parts,
such as biases, that a checkpoint either has or lacks. `w` is always some module's weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from msgspec import Struct

from ...weights.module import Linear, Module
from ...weights.tensor import Array, Unavailable
from ..ops import (
    Graph,
    Rope,
    Tokens,
    Value,
    attend,
    both_ways,
    linear,
    linears,
    norm,
    rotate,
    write_cache,
)

EMBEDDINGS = "embed_tokens", "embeddings"


class Decoder(Struct, frozen=True, kw_only=True):
    model_type: str
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    layer_types: list[str] | None = None
    sliding_window: int | None = None
    num_experts: int | None = None
    num_local_experts: int | None = None
    n_routed_experts: int | None = None
    """Families have these three names for one number."""
    ropes: dict[str, Rope] = {}
    """By layer type, or under "" if all layers have the same."""
    rope_switch: int | None = None
    """The length past which a sequence is long, for LongRoPE."""
    pad_token_id: int | None = None
    is_causal: bool = True
    """Some embedders are decoders that have been trained to attend both ways."""
    norm_offset: ClassVar[float] = 0
    """What the model adds to each norm's stored weight."""

    def build(self, graph: Graph, checkpoint: Module) -> None:
        """Write the model into `graph`, with the outputs "states" and "logits"."""
        graph.output("states", states := self.states(graph, checkpoint))
        # The head's error goes straight into the logits, so it keeps 8 bits, as in llama.cpp.
        logits = linear(states, self.head(checkpoint), min_bits=8)
        graph.output("logits", self.finish_logits(logits))

    def states(self, graph: Graph, checkpoint: Module) -> Value:
        return self.forward(self.embed(graph, self.table(checkpoint)), self.body(checkpoint))

    def body(self, checkpoint: Module) -> Module:
        if (w := checkpoint.parent_of(*EMBEDDINGS)) is None:
            raise Unavailable("its checkpoint has no embeddings that can be read")
        return w

    def table(self, checkpoint: Module) -> Module:
        return self.body(checkpoint)[EMBEDDINGS]

    def head(self, checkpoint: Module) -> Linear:
        owner, table = checkpoint.parent_of("lm_head"), self.table(checkpoint)
        head = (owner["lm_head"] if owner else table).linear()
        if head.weight.shape[:1] != table.tensor().shape[:1]:
            raise head.weight.misshapen()
        return replace(head, lora=checkpoint.loras.get("lm_head"))  # A tied head has no module.

    def classify(self, x: Value, checkpoint: Module, *, per_token: bool) -> Value:
        return linear(x, checkpoint["score"].linear())

    def answer(self, x: Value, checkpoint: Module, ids: Sequence[int]) -> Value:
        """A few of the logits. A GGUF reranker has only their rows of the head, as `score`."""
        head = checkpoint["score"].linear() if "score" in checkpoint else self.head(checkpoint)
        if not all(0 <= each < head.weight.shape[0] for each in ids):
            raise head.weight.misshapen()
        return self.finish_logits(linear(x, head[np.array(ids)], min_bits=16))

    def forward(self, x: Value, w: Module) -> Value:
        """From the embeddings to the final norm."""
        raise NotImplementedError

    def embed(self, graph: Graph, w: Module) -> Value:
        table = w.tensor()
        scale = self.token_scale(table.shape[-1])

        def look_up(tokens: Tokens) -> Array:
            rows = table.floats(self.table_ids(tokens)) * scale
            for span, first in zip(tokens.spans, tokens.first_rows, strict=False):
                if span.embeddings is not None:
                    rows[first : first + len(span.embeddings)] = span.embeddings
            for places, encoding in tokens.media():
                rows[places] = encoding[0]
            return rows

        return graph.input("embeddings", table.shape[-1], look_up)

    def table_ids(self, tokens: Tokens) -> Array:
        """The rows to look up. The id that stands for media may be past the end of the table."""
        ids = tokens.ids.copy()
        for places, _ in tokens.media():
            ids[places] = 0
        return ids

    def token_scale(self, hidden_size: int) -> float:
        """Multiplies the embeddings of tokens, but not those that a caller gives."""
        return 1

    def finish_logits(self, logits: Value) -> Value:
        return logits

    def layers(self, w: Module) -> Iterator[tuple[int, Module]]:
        return ((index, w[f"layers.{index}"]) for index in range(self.num_hidden_layers))

    def norm(self, x: Value, w: Module) -> Value:
        return norm(x, w.floats() + self.norm_offset, self.rms_norm_eps)

    def layer_type(self, index: int) -> str:
        if self.layer_types:
            return self.layer_types[index]
        return "sliding_attention" if self.sliding_window else "full_attention"

    def window(self, index: int) -> int:
        return (self.sliding_window or 0) if self.layer_type(index) == "sliding_attention" else 0

    def reach(self, graph: Graph, index: int) -> Value | None:
        return None if self.is_causal else both_ways(graph, self.window(index) or None)

    def rope(self, index: int) -> Rope | None:
        return self.ropes.get(self.layer_type(index), self.ropes.get(""))

    def attention(self, x: Value, w: Module, index: int, **options: float | None) -> Value:
        mixed = self.attend(*self.project(x, w), w, index, **options)
        return linear(mixed, w["o_proj", "out_proj", "dense"].linear())

    def project(self, x: Value, w: Module) -> tuple[Value, Value, Value]:
        if "qkv_proj" in w:
            fused = w["qkv_proj"].linear()
            heads = self.num_attention_heads, self.num_key_value_heads, self.num_key_value_heads
            layers = fused.split([fused.weight.shape[0] // sum(heads) * count for count in heads])
        else:
            layers = w.linears("q_proj", "k_proj", "v_proj")
        # These are a small part of a mixture, and at 4 bits they cause a quarter of its loss.
        is_mixture = self.num_experts or self.num_local_experts or self.n_routed_experts
        q, k, v = linears([(x, layers)], min_bits=8 if is_mixture else 4)
        return q, k, v

    def attend(
        self,
        q: Value,
        k: Value,
        v: Value,
        w: Module,
        index: int,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> Value:
        size, rope = k.chunks(self.num_key_value_heads)[0].width, self.rope(index)
        if "q_norm" in w or "q_layernorm" in w:
            q, k = (
                self.norm(q, w["q_norm", "q_layernorm"]),
                self.norm(k, w["k_norm", "k_layernorm"]),
            )
        q, k = rotate(q, rope, size), rotate(k, rope, size)
        cache = write_cache(k, v, self.num_key_value_heads, self.window(index))
        reach, sinks = self.reach(q.graph, index), w.optional("sinks")
        return attend(q, cache, scale or size**-0.5, reach=reach, softcap=softcap, sinks=sinks)
