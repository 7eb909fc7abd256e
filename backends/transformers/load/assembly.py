"""Chooses how a generative model runs, and builds its scheduler and stepper."""

import logging
import math
from dataclasses import dataclass

from ....common.config.schema import ModelConfig
from ..kernels.cpu.library import Unavailable
from ..run.runner import Runner
from ..run.stepper import Stepper
from ..schedule.blocks import BlockPool
from ..schedule.memory import CacheManager
from ..schedule.scheduler import Scheduler, StepLimits
from .arguments import Arguments
from .capacity import Capacity
from .compiled import load_compiled, runs_on_cpu

log = logging.getLogger(__name__)

MAX_LOGIT_BYTES = 64 << 20
MIN_IDLE_WINDOWS = 4
CPU_DRAFT_TOKENS = 16
"""On a GPU the default is none, since a step with draft tokens cannot replay a CUDA graph."""


@dataclass(frozen=True, slots=True)
class Assembly:
    stepper: Stepper
    capacity: Capacity


def assemble(config: ModelConfig, arguments: Arguments) -> Assembly:
    runner, capacity = _load(config, arguments)
    limits = StepLimits(
        max_num_seqs=capacity.max_num_seqs,
        max_tokens=capacity.max_step_tokens,
        max_logit_rows=MAX_LOGIT_BYTES // (4 * runner.vocab_size),
        splits_prompts=runner.resumes_prompts
        and config.settings.enable_chunked_prefill is not False,
        splits_media=runner.is_paged,
        rope_switch=runner.rope_switch if runner.is_paged else None,
    )
    scheduler = Scheduler(_cache_manager(capacity, caches_prefixes=runner.is_paged), limits)
    num_draft_tokens = arguments.num_speculative_tokens
    if num_draft_tokens is None:
        num_draft_tokens = CPU_DRAFT_TOKENS if runner.device_name == "cpu" else 0
    elif num_draft_tokens and not runner.takes_drafts:
        log.warning("ignoring 'num_speculative_tokens': this model's cache cannot undo a draft")
    return Assembly(Stepper(scheduler, runner, num_draft_tokens), capacity)


def _cache_manager(capacity: Capacity, *, caches_prefixes: bool) -> CacheManager:
    def pool(size: int, min_idle: int = 0) -> BlockPool:
        share = capacity.idle_share if caches_prefixes else 0
        return BlockPool(size, max(math.ceil(size * share), min_idle) if share else 0)

    # A cached prefix is of use only with the whole of its last window.
    idle_windows = MIN_IDLE_WINDOWS * math.ceil(capacity.window / capacity.block_size)
    num_states = capacity.num_states
    return CacheManager(
        capacity.block_size,
        pool(capacity.num_blocks),
        sliding=pool(capacity.num_window_blocks, idle_windows) if capacity.window else None,
        window=capacity.window,
        states=BlockPool(num_states, num_states // 2) if num_states else None,
    )


def _load(config: ModelConfig, arguments: Arguments) -> tuple[Runner, Capacity]:
    if runs_on_cpu(config, arguments):
        try:
            return load_compiled(config, arguments)
        except Unavailable as reason:
            log.info("the model runs on torch, because %s", reason)
    from .torch_path import load_on_torch

    return load_on_torch(config, arguments)
