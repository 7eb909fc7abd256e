"""The embedded engine's own arguments, beside the settings that all engines share."""

import math
from typing import Annotated

import msgspec
import psutil
import torch
from msgspec import Meta, Struct

from ...common.config.engine_args import select_engine_args
from ...common.config.schema import Count, ModelConfig
from ...common.errors import LoadError

HOST_KV_BYTES = 2 << 30
DEFAULT_GPU_UTILIZATION = 0.9
DEFAULT_GPU_SHARE = 0.5
GPU_ACTIVATION_BYTES = 1 << 30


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


def kv_budget(config: ModelConfig, arguments: Arguments, device: torch.device) -> int:
    """Bytes for the KV cache, once the weights are loaded.

    The defaults are modest, since LocalAI runs several models at once.
    """
    if arguments.kv_cache_memory_bytes:
        return arguments.kv_cache_memory_bytes
    if device.type != "cuda":
        return min(HOST_KV_BYTES, psutil.virtual_memory().available // 2)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    used = torch.cuda.memory_reserved(device)
    return gpu_kv_budget(free, total, used, config.settings.gpu_memory_utilization)


def gpu_kv_budget(free: int, total: int, used: int, utilization: float | None) -> int:
    """`utilization` is this process's share of the GPU; without it, half of what is left."""
    allowed = math.floor(total * (utilization or DEFAULT_GPU_UTILIZATION)) - used
    room = max(0, min(free, allowed) - GPU_ACTIVATION_BYTES)
    return room if utilization else math.floor(room * DEFAULT_GPU_SHARE)
