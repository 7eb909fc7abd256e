"""How much the engine holds at once: the KV budget, and what it allows in blocks and sequences."""

import logging
import math
from dataclasses import dataclass

import psutil

from ....common.config.schema import ModelConfig
from ....common.errors import LoadError
from ..batch.cache_spec import SLOTS_PER_SEQUENCE, CacheSpec
from .arguments import Arguments

log = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 8192
"""For models that declare none, such as Mamba."""
HOST_KV_BYTES = 2 << 30
GPU_MARGIN = 0.03
"""The share of a GPU that is left for CUDA graphs and for the allocator's fragments."""
KV_PER_WEIGHT_BYTE = 4
"""By default a GPU's KV cache is at most this many times the weights, or else one context."""


@dataclass(frozen=True, slots=True)
class Budget:
    num_bytes: int
    is_committed: bool
    """False if memory is taken only as it is used, and nobody asked for this much."""
    is_gpu: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuMemory:
    """In bytes, with the model loaded."""

    total: int
    free: int
    weights: int
    step: int
    """What the largest step takes while it runs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    num_bytes: int
    num_blocks: int
    num_window_blocks: int
    window: int
    """0 if sliding layers gain nothing from blocks of their own, and share the others' tables."""
    num_states: int
    block_size: int
    idle_share: float
    """How much of the cache old prefixes may fill before they are evicted; 0 caches none."""
    max_num_seqs: int
    max_step_tokens: int
    context_length: int
    max_output_tokens: int | None = None
    """Set for an encoder-decoder model, whose context holds the prompt alone."""

    def too_large_for(self, device: str) -> LoadError:
        return LoadError(
            f"a KV cache of {self.num_bytes} bytes does not fit on {device}; "
            "lower kv_cache_memory_bytes"
        )


def wanted_context(config: ModelConfig) -> int:
    window, wanted = config.checkpoint.window, config.settings.max_model_len
    return min(filter(None, (window, wanted)), default=DEFAULT_CONTEXT_LENGTH)


def step_size(config: ModelConfig, arguments: Arguments, *, is_gpu: bool) -> tuple[int, int]:
    """The most tokens and sequences in a step.

    A step is large enough for efficient products, and small enough not to hold up decoding.
    """
    default_tokens, default_seqs = (2048, 256) if is_gpu else (256, 64)
    num_seqs = config.settings.max_num_seqs or default_seqs
    num_tokens = arguments.max_num_batched_tokens or max(default_tokens, 2 * num_seqs)
    return num_tokens, min(num_seqs, num_tokens)


def plan_capacity(
    config: ModelConfig,
    arguments: Arguments,
    budget: Budget,
    spec: CacheSpec,
    context: int | None = None,
) -> Capacity:
    """Share the budget between sequences' fixed states, which get about half, and blocks.

    `context` is the most tokens that a sequence holds, if it is not the configured context.
    """
    size, context = arguments.block_size, context or wanted_context(config)
    step_tokens, num_seqs = step_size(config, arguments, is_gpu=budget.is_gpu)
    num_seqs, num_states = _plan_states(spec, budget.num_bytes, num_seqs)
    state_bytes = num_seqs * spec.per_sequence + num_states * spec.per_state
    splits_prompts = config.settings.enable_chunked_prefill is not False
    chunk_tokens = max(step_tokens, spec.longest_span) if splits_prompts else context
    num_blocks, num_window_blocks = _plan_blocks(
        spec, budget.num_bytes - state_bytes, size, num_seqs, context, chunk_tokens
    )
    if num_blocks < 1 or state_bytes > budget.num_bytes:
        raise LoadError(
            f"{budget.num_bytes} bytes are left for the KV cache, too few for one block of "
            f"{spec.of_sequence(size, size)}; raise kv_cache_memory_bytes or "
            "gpu_memory_utilization, or use a smaller model"
        )
    block_bytes = num_blocks * spec.per_token + num_window_blocks * spec.per_window_token
    # Old prefixes alone should not commit all of a budget that nobody asked for.
    idle_share = 1 if budget.is_committed else 0.25
    return Capacity(
        num_bytes=state_bytes + size * block_bytes,
        num_blocks=num_blocks,
        num_window_blocks=num_window_blocks,
        window=spec.window if num_window_blocks < num_blocks else 0,
        num_states=num_states,
        block_size=size,
        idle_share=0 if config.settings.enable_prefix_caching is False else idle_share,
        max_num_seqs=num_seqs,
        max_step_tokens=step_tokens,
        context_length=_context_length(config, context, num_blocks * size, budget.num_bytes),
    )


def _plan_states(spec: CacheSpec, num_bytes: int, num_seqs: int) -> tuple[int, int]:
    """How many sequences may run, and how many slots of recurrent state there are."""
    share = num_bytes // 2 if spec.per_token or spec.per_window_token else num_bytes
    if spec.per_sequence:
        return max(min(num_seqs, share // spec.per_sequence), 1), 0
    if not spec.per_state:
        return num_seqs, 0
    # The slots that running sequences leave over hold snapshots. An eighth is kept for those.
    num_states = max(min(share // spec.per_state, 4 * num_seqs + 16), SLOTS_PER_SEQUENCE)
    return min(num_seqs, (num_states - num_states // 8) // SLOTS_PER_SEQUENCE), num_states


def _plan_blocks(
    spec: CacheSpec, num_bytes: int, size: int, num_seqs: int, context: int, chunk_tokens: int
) -> tuple[int, int]:
    """The number of blocks for full attention, and for the sliding layers."""
    full_bytes, window_bytes = size * spec.per_token, size * spec.per_window_token
    per_context = math.ceil(context / size)
    if not full_bytes + window_bytes:
        return num_seqs * per_context, num_seqs * per_context
    even = num_bytes // (full_bytes + window_bytes)
    per_window = math.ceil(spec.window / size) + 1
    fewest = per_window + math.ceil(chunk_tokens / size) + 1
    if not window_bytes or spec.window >= context or even <= fewest:
        return even, even
    if not full_bytes:
        return max(num_seqs * per_context, even), even
    # Each sequence gets a window, and as much again is left for cached prefixes. If one whole
    # context would not fit beside that, the windows give way, down to a quarter of the memory.
    wanted = 2 * num_seqs * per_window + fewest
    allowed = max(num_bytes - per_context * full_bytes, num_bytes // 4) // window_bytes
    num_window_blocks = max(min(wanted, allowed, even), fewest)
    return (num_bytes - num_window_blocks * window_bytes) // full_bytes, num_window_blocks


def gpu_budget(
    memory: GpuMemory, one_context: int, all_contexts: int, utilization: float | None
) -> int:
    """The bytes for a GPU's KV cache, given what one sequence and all of them can use.

    `utilization` is this process's share of the GPU. Without it, the cache takes what one whole
    context needs, and beyond that leaves half of the free memory to LocalAI's other models.
    """
    room = memory.free - memory.step - math.ceil(memory.total * GPU_MARGIN)
    if utilization:
        wanted = math.floor(memory.total * utilization) - memory.weights - memory.step
    else:
        modest = min(room // 2, KV_PER_WEIGHT_BYTE * memory.weights, all_contexts)
        wanted = max(one_context, modest)
    return max(min(room, wanted), 0)


def host_budget(config: ModelConfig, arguments: Arguments) -> Budget:
    """The default is modest, since LocalAI runs several models at once."""
    if arguments.kv_cache_memory_bytes:
        return Budget(arguments.kv_cache_memory_bytes, is_committed=True)
    if config.settings.gpu_memory_utilization:
        log.warning("ignoring 'gpu_memory_utilization' without CUDA; set kv_cache_memory_bytes")
    return Budget(min(HOST_KV_BYTES, psutil.virtual_memory().available // 2), is_committed=False)


def _context_length(config: ModelConfig, wanted: int, num_slots: int, budget: int) -> int:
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
