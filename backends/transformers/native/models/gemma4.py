"""Gemma 4: layers that share keys, an input for each layer, and experts beside the MLP."""

from typing import ClassVar

from ...weights.module import Module
from ...weights.tensor import Array
from ..ops import (
    Cache,
    Tokens,
    Value,
    activate,
    attend,
    linear,
    linears,
    look_up,
    norm,
    rotate,
    route,
    softmax,
    write_cache,
)
from .feed_forward import mix, mlp, read_experts, router_logits
from .gemma import Gemma


class Gemma4(Gemma, frozen=True, kw_only=True):
    hidden_act: str = "gelu_pytorch_tanh"
    num_kv_shared_layers: int = 0
    placeholder_ids: list[int | None] = []
    """It reads these as padding. A GGUF file names none, and its padding is the token 0."""
    top_k_experts: int | None = None
    norm_offset: ClassVar[float] = 0

    def forward(self, x: Value, w: Module) -> Value:
        inputs = self.layer_inputs(x, w) if "embed_tokens_per_layer" in w else None
        caches: dict[str, Cache] = {}
        for index, layer in self.layers(w):
            normed = self.norm(x, layer["input_layernorm"])
            mixed = self.shared_attention(normed, layer["self_attn"], index, caches)
            x += self.norm(mixed, layer["post_attention_layernorm"])
            x += self.norm(self.feed_forward(x, layer), layer["post_feedforward_layernorm"])
            if inputs:
                gate = activate(linear(x, layer["per_layer_input_gate"].linear()), self.activation)
                update = linear(gate * inputs[index], layer["per_layer_projection"].linear())
                x += self.norm(update, layer["post_per_layer_input_norm"])
            x *= layer.floats("layer_scalar")
        return self.norm(x, w["norm"])

    def table_ids(self, tokens: Tokens) -> Array:
        ids = super().table_ids(tokens)
        for placeholder in self.placeholder_ids:
            ids[tokens.ids == placeholder] = self.pad_token_id or 0
        return ids

    def layer_inputs(self, x: Value, w: Module) -> list[Value]:
        table = w["embed_tokens_per_layer"].tensor()
        x.graph.takes_embeddings = False
        own = look_up(x.graph, table, self.table_ids)
        own *= (table.shape[-1] / self.num_hidden_layers) ** 0.5
        projected = linear(x, w["per_layer_model_projection"].linear(), min_bits=8) * x.width**-0.5
        both = self.norm(projected, w["per_layer_projection_norm"]) + own
        return (both * 0.5**0.5).chunks(self.num_hidden_layers)

    def shared_attention(self, x: Value, w: Module, index: int, caches: dict[str, Cache]) -> Value:
        """The last layers read their type's latest cache. Without `v_proj`, keys are values."""
        kind, rope, size = self.layer_type(index), self.rope(index), w["q_norm"].tensor().shape[0]
        is_sharing = index >= self.num_hidden_layers - self.num_kv_shared_layers and kind in caches
        names = [] if is_sharing else ["k_proj", "v_proj"] if "v_proj" in w else ["k_proj"]
        q, *kv = linears([(x, w.linears("q_proj", *names))])
        if kv:
            k = rotate(self.norm(kv[0], w["k_norm"]), rope, size)
            v = norm(kv[-1], None, self.rms_norm_eps, head_size=size)
            caches[kind] = write_cache(k, v, k.width // size, self.window(index))
        mixed = attend(rotate(self.norm(q, w["q_norm"]), rope, size), caches[kind], 1)
        return linear(mixed, w["o_proj"].linear())

    def feed_forward(self, x: Value, w: Module) -> Value:
        dense = mlp(self.norm(x, w["pre_feedforward_layernorm"]), w["mlp"], self.activation)
        if "router" not in w:
            return dense
        scaled = norm(x, w.floats("router.scale"), self.rms_norm_eps) * x.width**-0.5
        scores = softmax(router_logits(scaled, w["router.proj"]))
        routing = route(scores, self.top_k_experts or 0, gains=w.floats("router.per_expert_scale"))
        normed = self.norm(x, w["pre_feedforward_layernorm_2"])
        routed = mix(normed, routing, read_experts(w), self.activation)
        dense = self.norm(dense, w["post_feedforward_layernorm_1"])
        return dense + self.norm(routed, w["post_feedforward_layernorm_2"])
