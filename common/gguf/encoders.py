"""The configs of encoders, as `architectures.py` gives those of decoders."""

from ..json_types import is_list
from . import parts
from .metadata import Metadata
from .parts import FULL, SLIDING, Config
from .rope import plain_rope, read_rope

CLASSIFIER_POOLING = {1: "mean", 2: "cls"}


def bert(m: Metadata) -> Config:
    """Also RoBERTa and XLM-R, once the converter has cut their unused first positions."""
    config = _encoder(m, "bert")
    m.require(config["max_position_embeddings"] <= m.rows("position_embd.weight"), "context_length")
    return config | {"hidden_act": "gelu", "layer_norm_eps": _eps(m)}


def nomic_bert(m: Metadata) -> Config:
    config = _with_rope(m, _encoder(m, "nomic_bert"))
    return config | {"hidden_act": "silu", "layer_norm_eps": _eps(m)}


def modern_bert(m: Metadata) -> Config:
    config = _with_rope(m, _encoder(m, "modernbert"))
    window, pattern = m.count("attention.sliding_window", 0), "attention.sliding_window_pattern"
    if is_list(m.get(pattern, 3)):
        is_sliding = m.per_layer(pattern)
    else:  # Unlike a decoder's, its period begins with the layer that attends fully.
        is_sliding = [n % m.count(pattern, 3) for n in range(m.num_layers)]
    pooling = m.count("classifier.pooling_type", 1)
    m.serve_if(pooling in CLASSIFIER_POOLING, "classifier.pooling_type")
    local = plain_rope(m, "rope.freq_base_swa", 10000.0)
    return config | {
        "layer_types": [SLIDING if each and window else FULL for each in is_sliding],
        "local_attention": window,
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        "norm_eps": _eps(m),
        "hidden_activation": m.get("hidden_activation", "gelu"),
        "classifier_activation": m.get("classifier.activation", "gelu"),
        "classifier_pooling": CLASSIFIER_POOLING[pooling],
    }


def _encoder(m: Metadata, model_type: str) -> Config:
    # The converter writes a ModernBERT's epsilon under both keys.
    m.ignore("attention.causal", "attention.head_count_kv", "attention.layer_norm_rms_epsilon")
    m.ignore("feed_forward_length")
    return parts.transformer(m, model_type)


def _with_rope(m: Metadata, config: Config) -> Config:
    config |= parts.attention(m)
    return config | {"rope_parameters": read_rope(m, config["head_dim"])}


def _eps(m: Metadata) -> float:
    return m.number("attention.layer_norm_epsilon")
