"""The model families that the compiled step runs, and what their checkpoints call each weight.

A family's numbers (scales, windows, RoPE) are not listed here. `examination.py` reads them from
transformers' own model, and then checks the step against that model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

LLAMA_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
QK_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
SANDWICH_NORMS = {
    "attention_norm": "input_layernorm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """Names are relative to a layer. A single name for `qkv` or `gate_up` is a fused matrix."""

    norms: Mapping[str, str] = field(default_factory=lambda: LLAMA_NORMS)
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    final_norm: str = "model.norm"
    is_gated: bool = True
    norm_offset: float = 0.0
    """What the model adds to each norm's stored weight."""


LLAMA = Family()
GEMMA = Family(norm_offset=1.0)
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "qwen2", "smollm3", "granite"), LLAMA),
    "qwen3": Family(norms=LLAMA_NORMS | QK_NORMS),
    "granitemoehybrid": Family(
        gate_up=("shared_mlp.input_linear",), down="shared_mlp.output_linear"
    ),
    "gemma": GEMMA,
    "gemma2": replace(GEMMA, norms=SANDWICH_NORMS),
    "gemma3_text": replace(GEMMA, norms=SANDWICH_NORMS | QK_NORMS),
    "phi": Family(
        norms={"attention_norm": "input_layernorm"},
        output="self_attn.dense",
        gate_up=("mlp.fc1",),
        down="mlp.fc2",
        final_norm="model.final_layernorm",
        is_gated=False,
    ),
    "phi3": Family(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
}
"""By the `model_type` of config.json."""
