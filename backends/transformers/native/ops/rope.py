"""RoPE's frequencies, from transformers' `rope_parameters`, without torch.

The arithmetic is float32's, as in transformers, since the last bit of a frequency is multiplied by
the position.
"""

import math
from typing import Any

import numpy as np

from .....common.gguf.rope import ORIGINAL_WINDOW
from ...weights.tensor import Array, Unavailable

REQUIRED_KEYS = {
    "llama3": (ORIGINAL_WINDOW, "low_freq_factor", "high_freq_factor"),
    "yarn": (ORIGINAL_WINDOW,),
    "longrope": (ORIGINAL_WINDOW, "short_factor", "long_factor"),
}


def rope_frequencies(
    rope: dict[str, Any], head_dim: int, window: int, *, is_long: bool = False
) -> tuple[Array, float]:
    """The angle for each position of each pair that turns, and the factor on cosines and sines.

    `window` is the model's `max_position_embeddings`. `is_long` selects LongRoPE's second set.
    """
    kind, part = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1.0)
    if lacking := [key for key in REQUIRED_KEYS.get(kind, ()) if key not in rope]:
        raise Unavailable(f"{kind} RoPE needs {lacking[0]}")
    dim = head_dim if kind == "proportional" else int(head_dim * part)
    periods = np.float32(rope["rope_theta"]) ** (np.arange(0, dim, 2, dtype=np.float32) / dim)
    plain, factor = 1 / periods, rope.get("factor") or 1.0
    match kind:
        case "default":
            return plain, 1.0
        case "linear":
            return plain / factor, 1.0
        case "proportional":
            plain[int(part * head_dim // 2) :] = 0
            return plain / factor, 1.0
        case "llama3":
            turns = rope[ORIGINAL_WINDOW] * plain / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
            return _stretch(plain, factor, 1 - kept), 1.0
        case "yarn":
            factor = rope.get("factor") or window / rope[ORIGINAL_WINDOW]
            return _stretch(plain, factor, _yarn_ramp(rope, dim)), _yarn_gain(rope, factor)
        case "longrope":
            divisors = np.array(rope["long_factor" if is_long else "short_factor"], np.float32)
            factor = max(rope.get("factor") or window / rope[ORIGINAL_WINDOW], 1)
            gain = math.sqrt(1 + math.log(factor) / math.log(max(rope[ORIGINAL_WINDOW], 2)))
            return 1 / (divisors * periods), rope.get("attention_factor") or gain
        case _:
            raise Unavailable(f"the compiled step has no {kind} RoPE")


def mrope_axes(rope: dict[str, Any], count: int) -> list[int]:
    """Which of time, height and width each frequency takes. Empty for plain RoPE."""
    sections: list[int] = rope.get("mrope_section", [])
    if rope.get("mrope_interleaved"):
        return [n % 3 if n < 3 * sections[n % 3] else 0 for n in range(count)]
    return [axis for axis, size in enumerate(sections) for _ in range(size)]


def yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    return 0.1 * mscale * math.log(max(factor, 1)) + 1


def _stretch(frequencies: Array, factor: float, share: Array) -> Array:
    return (frequencies / factor * share + frequencies * (1 - share)).astype(np.float32)


def _yarn_ramp(rope: dict[str, Any], dim: int) -> Array:
    """From 0, for pairs that turned `beta_fast` times in the original window, to 1."""
    low, high = (
        dim / 2 * math.log(rope[ORIGINAL_WINDOW] / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return np.clip((np.arange(dim // 2, dtype=np.float32) - low) / (high - low or 1e-3), 0, 1)


def _yarn_gain(rope: dict[str, Any], factor: float) -> float:
    if rope.get("attention_factor"):
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_mscale(factor, rope["mscale"]) / yarn_mscale(factor, rope["mscale_all_dim"])
    return yarn_mscale(factor)
