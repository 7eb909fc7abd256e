"""A header's rotary position embeddings, as transformers' `rope_parameters`."""

from typing import Any

from .metadata import Metadata

ORIGINAL_WINDOW = "original_max_position_embeddings"
FACTOR_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def read_rope(m: Metadata, head_dim: int) -> dict[str, Any]:
    dim = m.count("rope.dimension_count", head_dim)
    m.require(dim <= head_dim and dim % 2 == 0, "rope.dimension_count")
    rope = plain_rope(m, "rope.freq_base", 10000.0)
    if dim < head_dim:
        # A quarter more, so that rounding down the product with `head_dim` gives `dim` again.
        exact = int(head_dim * (dim / head_dim)) == dim
        rope["partial_rotary_factor"] = (dim if exact else dim + 0.25) / head_dim
    window = m.count("rope.scaling.original_context_length", 0) or m.count("context_length")
    scaling, factors = _scaling(m), _factors(m, dim // 2)
    m.serve_if(not (scaling and factors), "rope.scaling.factor")
    needs_window = factors or scaling.get("rope_type") == "yarn"
    return rope | scaling | factors | ({ORIGINAL_WINDOW: window} if needs_window else {})


def plain_rope(m: Metadata, key: str, default: float) -> dict[str, Any]:
    m.require((theta := m.number(key, default)) > 1, key)
    return {"rope_type": "default", "rope_theta": theta}


def _scaling(m: Metadata) -> dict[str, Any]:
    kind = m.get("rope.scaling.type", "linear")
    factor = m.number("rope.scaling.factor", 0) or m.number("rope.scale_linear", 0) or 1.0
    m.serve_if(kind in ("none", "linear", "yarn", "longrope"), "rope.scaling.type")
    yarn = {
        "beta_fast": m.number("rope.scaling.yarn_beta_fast", 0) or 32.0,
        "beta_slow": m.number("rope.scaling.yarn_beta_slow", 0) or 1.0,
        # Older converters wrote no such key, and only gpt-oss was trained without rounding.
        "truncate": bool(m.get("rope.scaling.yarn_truncate", m.header.architecture != "gpt-oss")),
    }
    if kind in ("none", "longrope") or factor == 1:
        return {}
    return {"rope_type": kind, "factor": factor} | (yarn if kind == "yarn" else {})


def _factors(m: Metadata, count: int) -> dict[str, Any]:
    """Llama 3's scaling is stored as a divisor for each frequency: LongRoPE with one set."""
    fixed, short, long = FACTOR_TENSORS
    if m.has(fixed):
        short = long = fixed
    elif not (m.has(short) or m.has(long)):
        m.serve_if(m.number("rope.scaling.attn_factor", 1.0) == 1, "rope.scaling.attn_factor")
        return {}
    return {
        "rope_type": "longrope",
        "short_factor": m.factors(short, count),
        "long_factor": m.factors(long, count),
        "attention_factor": m.number("rope.scaling.attn_factor", 1.0),
    }
