"""The decoder layer that Llama and its relatives share, fused into half the torch operations.

A small model spends more of a step between its matrix products than in them. A layer is replaced
only if its class is known, since no short trial would show what depends on far positions, and only
if it then passes a trial, since transformers may have changed the class.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel

from .attention import attend, attend_uncached, attending

log = logging.getLogger(__name__)

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite", "GraniteMoeHybrid")
KNOWN_CLASSES = frozenset(
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}DecoderLayer"
    for name in FAMILIES
)

Angles = tuple[Tensor, Tensor]
"""RoPE's cosines and sines."""


class FusedLayer(nn.Module):
    """Takes a batch of one row, as the paged path gives."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        own = original.self_attn
        if mlp := getattr(original, "shared_mlp", None):
            self.gate_up, self.down = mlp.input_linear, mlp.output_linear
        else:
            mlp = original.mlp
            self.gate_up, self.down = _stacked(mlp.gate_proj, mlp.up_proj), mlp.down_proj
        self.qkv, self.output = _stacked(own.q_proj, own.k_proj, own.v_proj), own.o_proj
        self.attention_norm = original.input_layernorm
        self.mlp_norm = original.post_attention_layernorm
        self.q_norm, self.k_norm = getattr(own, "q_norm", None), getattr(own, "k_norm", None)
        self._residual_scale = getattr(original, "residual_multiplier", 1.0)
        self._uses_rope = getattr(own, "use_rope", True)
        self._head_dim = dim = own.head_dim
        self._num_heads = [own.q_proj.out_features // dim, own.k_proj.out_features // dim]
        self._signs = self.qkv.weight.new_tensor([-1, 1]).repeat_interleave(dim // 2)

    def forward(self, x: Tensor, *, position_embeddings: Angles | None, **_: Any) -> Tensor:
        num_tokens = x.shape[1]
        heads = self._project(x).view(1, num_tokens, -1, self._head_dim)
        rotated = self._rotate(heads, position_embeddings if self._uses_rope else None)
        query, key = rotated.split_with_sizes(self._num_heads, 1)
        value = heads[:, :, sum(self._num_heads) :].transpose(1, 2)
        x = self._add(x, self.output, attend(query, key, value, {}).reshape(1, num_tokens, -1))
        return self._add(x, self.down, self._gate(x))

    def _project(self, x: Tensor) -> Tensor:
        return self.qkv(self.attention_norm(x))

    def _rotate(self, heads: Tensor, angles: Angles | None) -> Tensor:
        """The queries and keys, [1, heads, tokens, dim], after their norms and RoPE."""
        qk = heads[:, :, : sum(self._num_heads)].transpose(1, 2)
        if self.q_norm and self.k_norm:
            query, key = qk.split_with_sizes(self._num_heads, 1)
            qk = torch.cat([self.q_norm(query), self.k_norm(key)], 1)
        if angles is None:
            return qk
        cos, sin = angles
        return qk.roll(self._head_dim // 2, -1).mul_(sin * self._signs).addcmul_(qk, cos)

    def _gate(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return silu(gate).mul_(up)

    def _add(self, residual: Tensor, linear: nn.Linear, x: Tensor) -> Tensor:
        return residual.add(linear(x), alpha=self._residual_scale)


def fuse_layers(model: PreTrainedModel, kind: type[FusedLayer] = FusedLayer) -> None:
    """Replace each layer that a `kind` equals. The model must be using our attention."""
    # Paths, not layers, so that each original is freed before the next is copied.
    for path in [path for path, module in model.named_modules() if _is_candidate(module)]:
        original = model.get_submodule(path)
        try:
            fused = kind(original)
            if _agree(original, fused, num_tokens=4) and _agree(original, fused, num_tokens=1):
                model.set_submodule(path, fused)
        except Exception as error:  # The class may have changed, or Triton may refuse a kernel.
            log.debug("%s keeps its own code: %r", path, error)


def _is_candidate(module: nn.Module) -> bool:
    """Quantized layers are not, as their weights cannot be stacked."""
    kind = type(module)
    linears = (each for each in module.modules() if isinstance(each, nn.Linear))
    return (
        f"{kind.__module__}.{kind.__name__}" in KNOWN_CLASSES
        and not getattr(module, "has_experts", False)
        and all(type(each) is nn.Linear and type(each.weight) is nn.Parameter for each in linears)
    )


def _agree(original: Any, fused: FusedLayer, num_tokens: int) -> bool:
    weight, generator = fused.qkv.weight, torch.Generator().manual_seed(0)
    x = torch.randn(1, num_tokens, weight.shape[1], generator=generator).to(weight)
    dim = original.self_attn.head_dim
    angles = torch.randn(1, num_tokens, dim, generator=generator).to(weight)
    with attending(attend_uncached):
        expected, actual = (
            (layer(x, position_embeddings=(angles.cos(), angles.sin())) - x).float()
            for layer in (original, fused)
        )
    tolerance = 1e-4 if weight.dtype == torch.float32 else 0.05
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def _stacked(*layers: nn.Linear) -> nn.Linear:
    stacked = nn.Linear(layers[0].in_features, 1, bias=False, device="meta")
    stacked.weight = nn.Parameter(torch.cat([each.weight for each in layers]), False)
    stacked.out_features = len(stacked.weight)
    if layers[0].bias is not None:
        stacked.bias = nn.Parameter(torch.cat([each.bias for each in layers]), False)
    return stacked
