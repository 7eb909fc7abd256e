"""Which way a checkpoint will run, as far as its config says. It reads no weights."""

from collections.abc import Iterable

from ....common.config.checkpoint import is_encoder_decoder
from ....common.config.schema import ModelConfig
from ..kernels.cpu.library import Unavailable
from .arguments import read_arguments
from .compiled import check_eligible, choose_variant, runs_on_cpu

SLIDING_TYPES = {"sliding_attention", "hybrid_sliding"}
ATTENTION_TYPES = {"full_attention", "attention", "chunked_attention", "hybrid", *SLIDING_TYPES}
RECURRENT_TYPES = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
STATELESS_TYPES = {"mlp", "moe"}
UNPAGED_FAMILIES = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba"), "Mamba 1 cannot continue from its state"),
    **dict.fromkeys(("rwkv", "recurrent_gemma"), "its layers keep state in a way of their own"),
    "bloom": "its attention is its own code",
}
"""What the load's trial is known to find, and a config's layer types do not show."""
TRIAL = "the load keeps this path if it gives the model's own logits"


def unpaged_layer_types(layer_types: Iterable[str]) -> list[str]:
    """Those of transformers' layer types that the paged path cannot run."""
    return sorted(set(layer_types) - ATTENTION_TYPES - RECURRENT_TYPES - STATELESS_TYPES)


def compiled_variant(config: ModelConfig) -> str:
    """The compiled step's kernels. Raises `Unavailable` if the config sends the model to torch."""
    arguments = read_arguments(config)
    if not runs_on_cpu(config, arguments):
        raise Unavailable("it runs on a GPU")
    check_eligible(config)
    return choose_variant(arguments)


def expected_path(config: ModelConfig) -> str:
    """The path and the reason for it, for `doctor`. Only a load can try the weights."""
    if is_encoder_decoder(config.checkpoint):
        return "the encoder-decoder path, on torch, where requests take turns"
    try:
        variant = compiled_variant(config)
    except Unavailable as reason:
        return f"{_torch_path(config)}. It runs on torch because {reason}"
    return f"the compiled step with {variant} kernels, as a dense decoder on a CPU; {TRIAL}"


def _torch_path(config: ModelConfig) -> str:
    hf_config = config.checkpoint.hf_config
    text_config = hf_config.get("text_config") or hf_config
    layer_types = text_config.get("layer_types") or text_config.get("layers_block_type") or ()
    reason = UNPAGED_FAMILIES.get(text_config.get("model_type", ""))
    if other := unpaged_layer_types(layer_types):
        reason = f"it has layers of type {', '.join(other)}"
    if reason:
        return f"unpaged, one request at a time, because {reason}"
    return f"paged and batched, as its config names no layer that prevents it; {TRIAL}"
