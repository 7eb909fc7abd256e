"""The kinds of layer that transformers' configs name. `doctor` reads this without torch."""

from collections.abc import Iterable

SLIDING_TYPES = {"sliding_attention", "hybrid_sliding"}
ATTENTION_TYPES = {"full_attention", "attention", "chunked_attention", "hybrid", *SLIDING_TYPES}
RECURRENT_TYPES = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
STATELESS_TYPES = {"mlp", "moe"}


def unpaged_layer_types(layer_types: Iterable[str]) -> list[str]:
    """Those of transformers' layer types that the paged path cannot run."""
    return sorted(set(layer_types) - ATTENTION_TYPES - RECURRENT_TYPES - STATELESS_TYPES)
