"""Completes a LoRA adapter for the layers that SGLang fuses.

SGLang stacks Q, K and V into one matrix, and gate and up into another. A LoRA adapter that changes
only part of such a group would kill the scheduler, so the rest of the group gets zero matrices.
"""

from pathlib import Path

import numpy as np
from safetensors import safe_open

from ...common.config.schema import Checkpoint
from ..shared.lora import Factors

ATTENTION = ("q_proj", "k_proj", "v_proj")
FEED_FORWARD = ("gate_proj", "up_proj")


def fill_fused_groups(factors: Factors, checkpoint: Checkpoint) -> Factors:
    present = _layer_names(checkpoint)
    filled = dict(factors)
    for module, (a, b) in factors.items():
        parent, _, name = module.rpartition(".")
        group = next((group for group in (ATTENTION, FEED_FORWARD) if name in group), ())
        for other in present.intersection(group):
            width = _attention_width(checkpoint, other) if group is ATTENTION else len(b)
            zeros = np.zeros_like(a), np.zeros((width, len(a)), np.float32)
            filled.setdefault(f"{parent}.{other}", zeros)
    return filled


def _layer_names(checkpoint: Checkpoint) -> set[str]:
    """Some models have an `up_proj` with no gate. Without safetensors, assume the usual."""
    names = set()
    for path in Path(checkpoint.path).glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            names.update(part for key in file.keys() for part in key.split("."))  # noqa: SIM118
    return names or {*ATTENTION, *FEED_FORWARD}


def _attention_width(checkpoint: Checkpoint, name: str) -> int:
    config = checkpoint.text_config
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    return head_dim * (num_heads if name == "q_proj" else num_kv_heads)
