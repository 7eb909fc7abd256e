"""The embedded engine's own arguments, beside the settings that all engines share."""

import logging
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ....common.config.engine_args import select_engine_args
from ....common.config.schema import Count, ModelConfig, Settings
from ....common.errors import LoadError

log = logging.getLogger(__name__)


class Arguments(Struct, frozen=True, kw_only=True):
    """None is a default that depends on the device."""

    device: str = "auto"
    attn_implementation: str | None = None
    kv_cache_memory_bytes: Count | None = None
    max_num_batched_tokens: Count | None = None
    block_size: Annotated[int, Meta(ge=1, le=1024)] = 16
    num_speculative_tokens: Annotated[int, Meta(ge=0, le=64)] | None = None
    forced_bos_token: str | None = None
    """An encoder-decoder model's first token, which names the language to translate into."""
    cpu_kernels: str | bool = "auto"
    """YAML reads a bare `off` as false."""


def read_arguments(config: ModelConfig) -> Arguments:
    given = select_engine_args(config, Arguments.__struct_fields__)
    try:
        return msgspec.convert(given, Arguments, strict=False)
    except msgspec.ValidationError as error:
        raise LoadError(f"an argument of the transformers engine is not valid: {error}") from None


def warn_unused(settings: Settings, device_type: str) -> None:
    """Name the shared settings that have no effect on this engine and device."""
    unused = {
        "data_parallel_size": (settings.data_parallel_size or 1) > 1,
        "tensor_parallel_size": (settings.tensor_parallel_size or 1) > 1 and device_type != "cuda",
        "pipeline_parallel_size": (settings.pipeline_parallel_size or 1) > 1
        and device_type != "cuda",
        "load_format": settings.load_format not in (None, "auto", "safetensors"),
    }
    for name in (name for name, is_unused in unused.items() if is_unused):
        log.warning("ignoring %r: the embedded engine has no use for it on %s", name, device_type)
