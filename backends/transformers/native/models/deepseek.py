"""DeepSeek V3 and GLM-4-MoE-Lite, with latent attention.

Only the latent is cached, as one head that all queries share. What would expand it to a head's keys
is applied to the query instead, and what would expand it to values is applied to the result.
"""

from typing import Any

import numpy as np

from ...weights.module import Linear, Module
from ..ops import Value, attend, concatenate, gather, linear, linears, norm, rotate, write_cache
from ..ops.rope import yarn_mscale
from .glm4_moe import Glm4Moe

LATENT_EPS = 1e-6


class DeepSeek(Glm4Moe, frozen=True, kw_only=True):
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_interleave: bool = True
    rope_parameters: dict[str, Any] = {}

    def attention(self, x: Value, w: Module, index: int, **options: float | None) -> Value:
        first = w["q_a_proj", "q_proj"].linear(), w["kv_a_proj_with_mqa"].linear()
        q, kv = linears([(x, first)])
        if "q_a_proj" in w:
            q = linear(
                norm(q, w.floats("q_a_layernorm.weight"), LATENT_EPS), w["q_b_proj"].linear()
            )
        latent, k_rope = kv.split([kv.width - self.qk_rope_head_dim, self.qk_rope_head_dim])
        latent = norm(latent, w.floats("kv_a_layernorm.weight"), LATENT_EPS)
        cache = write_cache(concatenate([latent, self.rotate(k_rope, index)]), latent, 1)

        parts = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim] * self.num_attention_heads)
        to_latent, to_values = self.expansions(w)
        absorbed = linears(
            [(q, [each]) for q, each in zip(parts[::2], to_latent, strict=True)], min_bits=16
        )
        parts[::2], parts[1::2] = absorbed, [self.rotate(q, index) for q in parts[1::2]]
        heads = attend(concatenate(parts), cache, self.scale()).chunks(self.num_attention_heads)
        values = linears(
            [(y, [each]) for y, each in zip(heads, to_values, strict=True)], min_bits=16
        )
        return linear(concatenate(values), w["o_proj"].linear())

    def expansions(self, w: Module) -> tuple[list[Linear], list[Linear]]:
        """For each head, its keys' matrix transposed, and its values'. GGUF stores them so."""
        if "k_b_proj" in w:
            keys, values = w.linears("k_b_proj", "v_b_proj")
            heads = range(self.num_attention_heads)
            return [keys[head] for head in heads], [values[head] for head in heads]
        sizes = [self.qk_nope_head_dim, self.v_head_dim] * self.num_attention_heads
        both = w["kv_b_proj"].linear().split(sizes)
        return [Linear(each.weight.transposed()) for each in both[::2]], both[1::2]

    def rotate(self, x: Value, index: int) -> Value:
        if self.rope_interleave:
            x = gather(x, np.arange(x.width).reshape(-1, 2).T)
        return rotate(x, self.rope(index), x.width)

    def scale(self) -> float:
        """YaRN sharpens the whole of the softmax here, and not only the part that it rotates."""
        yarn = self.rope_parameters if self.rope_parameters.get("rope_type") != "default" else {}
        sharpness = yarn_mscale(yarn.get("factor", 1), yarn.get("mscale_all_dim") or 0)
        return sharpness**2 * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
