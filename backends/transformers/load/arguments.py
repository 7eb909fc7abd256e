"""The embedded engine's own arguments, beside the settings that all engines share."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ....common.config.engine_args import select_engine_args
from ....common.config.schema import Count, ModelConfig
from ....common.errors import LoadError


class Arguments(Struct, frozen=True, kw_only=True):
    """None is a default that depends on the device."""

    device: str = "auto"
    attn_implementation: str | None = None
    kv_cache_memory_bytes: Count | None = None
    max_num_batched_tokens: Count | None = None
    block_size: Annotated[int, Meta(ge=1, le=1024)] = 16
    num_speculative_tokens: Annotated[int, Meta(ge=0, le=64)] = 0
    pack_weights: bool = True


def read_arguments(config: ModelConfig) -> Arguments:
    given = select_engine_args(config, Arguments.__struct_fields__)
    try:
        return msgspec.convert(given, Arguments, strict=False)
    except msgspec.ValidationError as error:
        raise LoadError(f"an argument of the transformers engine is not valid: {error}") from None
