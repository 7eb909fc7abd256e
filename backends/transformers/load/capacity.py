"""How much the engine holds at once: the KV budget, and what it allows in blocks and sequences."""

import logging
import math
from dataclasses import dataclass

import psutil

from ....common.config.schema import ModelConfig
from ....common.errors import LoadError
from .arguments import Arguments

log = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 8192
"""For models that declare none, such as Mamba."""
HOST_KV_BYTES = 2 << 30
DEFAULT_GPU_UTILIZATION = 0.9
GPU_ACTIVATION_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class Budget:
    num_bytes: int
    is_committed: bool
    """False if memory is taken only as it is used, and nobody asked for this much."""
    is_gpu: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    num_bytes: int
    num_blocks: int
    block_size: int
    max_idle_blocks: int
    max_num_seqs: int
    max_step_tokens: int
    context_length: int

    def too_large_for(self, device: str) -> LoadError:
        return LoadError(
            f"a KV cache of {self.num_bytes} bytes does not fit on {device}; "
            "lower kv_cache_memory_bytes"
        )


def wanted_context(config: ModelConfig) -> int:
    window, wanted = config.checkpoint.window, config.settings.max_model_len
    return min(filter(None, (window, wanted)), default=DEFAULT_CONTEXT_LENGTH)


def plan_capacity(
    config: ModelConfig,
    arguments: Arguments,
    budget: Budget,
    bytes_per_sequence: int = 0,
    bytes_per_token: int = 0,
) -> Capacity:
    """Share the budget between sequences' fixed states, which get at most half, and blocks."""
    num_bytes = budget.num_bytes
    # A step is large enough for efficient products, and small enough not to hold up decoding.
    default_tokens, default_seqs = (2048, 256) if budget.is_gpu else (256, 64)
    num_seqs = config.settings.max_num_seqs or default_seqs
    step_tokens = arguments.max_num_batched_tokens or max(default_tokens, 2 * num_seqs)
    num_seqs = min(num_seqs, step_tokens)
    if bytes_per_sequence:
        num_seqs = max(min(num_seqs, num_bytes // 2 // bytes_per_sequence), 1)
    state_bytes, block_bytes = num_seqs * bytes_per_sequence, arguments.block_size * bytes_per_token
    if block_bytes:
        num_blocks = (num_bytes - state_bytes) // block_bytes
    else:
        num_blocks = num_seqs * math.ceil(wanted_context(config) / arguments.block_size)
    if num_blocks < 1:
        raise LoadError(
            f"{num_bytes} bytes are left for the KV cache, too few for one block of {block_bytes}; "
            "raise kv_cache_memory_bytes or gpu_memory_utilization, or use a smaller model"
        )
    # Old prefixes alone should not commit all of a budget that nobody asked for.
    max_idle = num_blocks if budget.is_committed else math.ceil(num_blocks / 4)
    return Capacity(
        num_bytes=state_bytes + num_blocks * block_bytes,
        num_blocks=num_blocks,
        block_size=arguments.block_size,
        max_idle_blocks=0 if config.settings.enable_prefix_caching is False else max_idle,
        max_num_seqs=num_seqs,
        max_step_tokens=step_tokens,
        context_length=_context_length(config, num_blocks * arguments.block_size, num_bytes),
    )


def gpu_budget(free: int, total: int, used: int, utilization: float | None) -> int:
    """`utilization` is this process's share of the GPU. Without it, take half of what is left."""
    allowed = math.floor(total * (utilization or DEFAULT_GPU_UTILIZATION)) - used
    room = max(0, min(free, allowed) - GPU_ACTIVATION_BYTES)
    return room if utilization else room // 2


def host_budget(config: ModelConfig, arguments: Arguments) -> Budget:
    """The default is modest, since LocalAI runs several models at once."""
    if arguments.kv_cache_memory_bytes:
        return Budget(arguments.kv_cache_memory_bytes, is_committed=True)
    if config.settings.gpu_memory_utilization:
        log.warning("ignoring 'gpu_memory_utilization' without CUDA; set kv_cache_memory_bytes")
    return Budget(min(HOST_KV_BYTES, psutil.virtual_memory().available // 2), is_committed=False)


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
