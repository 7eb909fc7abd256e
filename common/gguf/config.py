"""A GGUF model's config.json, or the reason why Enginebay would not run it faithfully."""

from collections.abc import Iterable
from typing import Any

from ..errors import NotServed
from .architectures import ARCHITECTURES
from .header import Header, TensorInfo
from .metadata import Metadata
from .tensor_names import is_known, is_weight

TENSOR_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
)
MAX_HEAD_DIM = 1 << 14
# Outside the architecture's own keys, only these change how the weights are to be used.
ROTATED_WEIGHTS = "prism."


def read_config(header: Header) -> dict[str, Any]:
    """Raises `NotServed` for anything in the header that the config would not account for."""
    if (kind := header.metadata.get("general.type", "model")) != "model":
        what = "LoRA adapters" if kind == "adapter" else f"files of the type {kind!r:.80}"
        raise NotServed(f"Enginebay does not serve GGUF {what}")
    _refuse("of the architecture", {header.architecture} - ARCHITECTURES.keys())
    metadata = Metadata(header)
    weights = list_weights(header)
    _refuse("with tensors of the type", {t.type for t in weights.values()} - set(TENSOR_TYPES))
    config = ARCHITECTURES[header.architecture](metadata)
    if config.get("head_dim", 0) > MAX_HEAD_DIM:
        raise metadata.damaged(f"its heads cannot have {config['head_dim']} dimensions")
    metadata.ignore("pooling_type", "classifier.output_labels")
    metadata.ignore("rope.scaling.original_context_length")
    if header.metadata.get(f"{header.architecture}.attention.causal") is True:
        metadata.ignore("attention.causal")
    rotated = {key for key in header.metadata if key.startswith(ROTATED_WEIGHTS)}
    _refuse("with the key", metadata.unread | rotated)
    _refuse("with the tensor", (n for n in weights if not is_known(n, config["model_type"])))
    return config


def list_weights(header: Header) -> dict[str, TensorInfo]:
    heads = Metadata(header).prediction_heads
    return {name: info for name, info in header.tensors.items() if is_weight(name, heads)}


def _refuse(what: str, names: Iterable[str]) -> None:
    if (name := min(names, default=None)) is not None:
        raise NotServed(f"Enginebay does not serve GGUF models {what} {name!r:.80}")
