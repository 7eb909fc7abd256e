"""How much the engine holds at once: the KV budget, and what it allows in blocks and sequences."""

import logging
import math
from dataclasses import dataclass

import psutil
import torch

from ....common.config.schema import ModelConfig
from ....common.errors import LoadError
from .arguments import Arguments

log = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 8192
"""For models that declare none, such as Mamba."""
HOST_KV_BYTES = 2 << 30
DEFAULT_GPU_UTILIZATION = 0.9
GPU_ACTIVATION_BYTES = 1 << 30


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    num_bytes: int
    num_blocks: int
    max_idle_blocks: int
    max_num_seqs: int
    max_step_tokens: int
    context_length: int


def wanted_context(config: ModelConfig) -> int:
    window, wanted = config.checkpoint.window, config.settings.max_model_len
    return min(filter(None, (window, wanted)), default=DEFAULT_CONTEXT_LENGTH)


def plan_capacity(
    config: ModelConfig,
    arguments: Arguments,
    device: torch.device,
    bytes_per_sequence: int,
    bytes_per_token: int,
) -> Capacity:
    """Share the budget between sequences' fixed states, which get at most half, and blocks."""
    budget = arguments.kv_cache_memory_bytes or _default_budget(config, device)
    # A step is large enough for efficient products, and small enough not to hold up decoding.
    default_tokens, default_seqs = (2048, 256) if device.type == "cuda" else (256, 64)
    num_seqs = config.settings.max_num_seqs or default_seqs
    step_tokens = arguments.max_num_batched_tokens or max(default_tokens, 2 * num_seqs)
    num_seqs = min(num_seqs, step_tokens)
    if bytes_per_sequence:
        num_seqs = max(min(num_seqs, budget // 2 // bytes_per_sequence), 1)
    state_bytes, block_bytes = num_seqs * bytes_per_sequence, arguments.block_size * bytes_per_token
    if block_bytes:
        num_blocks = (budget - state_bytes) // block_bytes
    else:
        num_blocks = num_seqs * math.ceil(wanted_context(config) / arguments.block_size)
    if num_blocks < 1:
        raise LoadError(
            f"{budget} bytes are left for the KV cache, too few for one block of {block_bytes}; "
            "raise kv_cache_memory_bytes or gpu_memory_utilization, or use a smaller model"
        )
    # Old prefixes alone should not commit all of a budget that nobody asked for.
    is_committed = device.type != "cpu" or arguments.kv_cache_memory_bytes
    max_idle = num_blocks if is_committed else math.ceil(num_blocks / 4)
    return Capacity(
        num_bytes=state_bytes + num_blocks * block_bytes,
        num_blocks=num_blocks,
        max_idle_blocks=0 if config.settings.enable_prefix_caching is False else max_idle,
        max_num_seqs=num_seqs,
        max_step_tokens=step_tokens,
        context_length=_context_length(config, num_blocks * arguments.block_size, budget),
    )


def gpu_budget(free: int, total: int, used: int, utilization: float | None) -> int:
    """`utilization` is this process's share of the GPU. Without it, take half of what is left."""
    allowed = math.floor(total * (utilization or DEFAULT_GPU_UTILIZATION)) - used
    room = max(0, min(free, allowed) - GPU_ACTIVATION_BYTES)
    return room if utilization else room // 2


def _default_budget(config: ModelConfig, device: torch.device) -> int:
    """Modest, since LocalAI runs several models at once."""
    utilization = config.settings.gpu_memory_utilization
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return gpu_budget(free, total, torch.cuda.memory_reserved(device), utilization)
    if utilization:
        log.warning("ignoring 'gpu_memory_utilization' on %s; set kv_cache_memory_bytes", device)
    return min(HOST_KV_BYTES, psutil.virtual_memory().available // 2)


def _context_length(config: ModelConfig, num_slots: int, budget: int) -> int:
    wanted = wanted_context(config)
    if num_slots < wanted:
        log.warning(
            "the context is %d tokens, not %d, because the KV cache holds no more in %d MiB; "
            "raise kv_cache_memory_bytes for a longer one",
            num_slots,
            wanted,
            budget >> 20,
        )
    elif wanted < (config.settings.max_model_len or 0):
        log.warning("max_model_len is cut to %d, the longest that the checkpoint declares", wanted)
    return min(wanted, num_slots)
