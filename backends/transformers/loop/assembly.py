"""Builds the scheduler and the stepper around a loaded model."""

import logging
import math
from dataclasses import dataclass

from ....common.config.schema import ModelConfig
from ..batch.media import MediaEncoder
from ..batch.runner import Runner
from ..schedule.blocks import BlockPool
from ..schedule.memory import CacheManager
from ..schedule.scheduler import Scheduler, StepLimits
from ..schedule.speculation import Drafter
from .arguments import Arguments
from .capacity import Capacity
from .stepper import Stepper

log = logging.getLogger(__name__)

MAX_LOGIT_BYTES = 64 << 20
MIN_IDLE_WINDOWS = 4
CPU_DRAFT_TOKENS = 16
"""On a GPU the default is none, since a step with draft tokens cannot replay a CUDA graph."""


@dataclass(frozen=True, slots=True)
class DecoderStart:
    token_id: int
    forced_bos_token_id: int | None
    """The first token of the output, which can name its language."""


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """What a runtime hands to the loop."""

    runner: Runner
    capacity: Capacity
    media: MediaEncoder | None = None
    decoder_start: DecoderStart | None = None
    """Set for an encoder-decoder model, and for no other."""


def build_stepper(config: ModelConfig, arguments: Arguments, model: LoadedModel) -> Stepper:
    runner, capacity = model.runner, model.capacity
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
    return Stepper(scheduler, runner, Drafter(num_draft_tokens))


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
