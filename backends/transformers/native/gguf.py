"""What a GGUF model has in place of transformers, which describes and checks other checkpoints."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ....common.config.schema import ModelConfig
from ....common.errors import NotServed
from ....common.gguf.projector import Projector
from ....common.gguf.rope import ORIGINAL_WINDOW
from ..weights.gguf import layer_config, map_gguf
from ..weights.module import Module
from ..weights.tensor import Unavailable
from .models import Description
from .ops.rope import mrope_axes, rope_frequencies

log = logging.getLogger(__name__)


@contextmanager
def open_gguf(config: ModelConfig) -> Iterator[Module]:
    """The file's tensors. The block must read them all, or the model is not the one it built."""
    checkpoint, quantization = config.checkpoint, config.settings.quantization
    module = Module.of(map_gguf(Path(checkpoint.path), checkpoint.hf_config))
    if quantization and not all(tensor.is_float for tensor in module.tensors.values()):
        log.warning(
            "quantization: %s leaves the file's quantized tensors as they are", quantization
        )
    yield module
    if module.unread:
        raise Unavailable(f"its family has no use for the tensor {min(module.unread)}")


@contextmanager
def only_compiled(config: ModelConfig) -> Iterator[None]:
    """torch cannot run a GGUF model, so any reason to leave the compiled step fails the load."""
    try:
        yield
    except Unavailable as reason:
        path = config.checkpoint.path
        raise NotServed(f"Enginebay cannot run {path}, because {reason}") from None


def describe(hf_config: dict[str, Any], projector: Projector | None = None) -> Description:
    parameters = hf_config.get("rope_parameters") or {}
    by_kind = {"": parameters} if "rope_theta" in parameters else parameters
    kinds: list[str] = hf_config.get("layer_types", [])
    ropes: dict[str, Any] = {}
    for kind, rope in by_kind.items():
        head_dim = layer_config(hf_config, kinds.index(kind) if kind in kinds else 0)["head_dim"]
        (short, scale), (long, _) = (
            rope_frequencies(rope, head_dim, hf_config["max_position_embeddings"], is_long=is_long)
            for is_long in (False, True)
        )
        ropes[kind] = {"frequencies": short.tolist(), "long_frequencies": long.tolist()}
        ropes[kind] |= {"scale": scale, "axes": mrope_axes(rope, len(short))}
    switches = parameters.get("short_factor") != parameters.get("long_factor")
    switch = parameters[ORIGINAL_WINDOW] if switches else None
    tower = projector.config["vision_config"] if projector else {}
    depth = len(tower.get("deepstack_visual_indexes", ()))
    return hf_config | {"ropes": ropes, "rope_switch": switch, "deepstack_depth": depth}
