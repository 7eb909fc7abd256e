"""Sizes a torch model's caches for the memory of its device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from .....common.config.schema import ModelConfig
from ...batch.cache_spec import CacheSpec
from ...loop.arguments import Arguments
from ...loop.capacity import (
    Budget,
    Capacity,
    gpu_budget,
    host_budget,
    plan_capacity,
    step_size,
    wanted_context,
)
from . import cuda


def plan_on_device(
    config: ModelConfig,
    arguments: Arguments,
    model: PreTrainedModel,
    spec: CacheSpec,
    run_step: Callable[[int], object],
    context: int | None = None,
) -> Capacity:
    """`run_step` runs the largest step that a given number of tokens allows."""
    if model.device.type != "cuda":
        budget = host_budget(config, arguments)
        budget = budget if model.device.type == "cpu" else replace(budget, is_committed=True)
        return plan_capacity(config, arguments, budget, spec, context)
    if not (num_bytes := arguments.kv_cache_memory_bytes):
        num_tokens, num_seqs = step_size(config, arguments, is_gpu=True)
        context = context or wanted_context(config)
        num_tokens = min(num_tokens, context)
        memory = cuda.measure_gpu(model, partial(run_step, num_tokens))
        # Blocks are whole, and a window may lie across one more.
        slack = 3 * arguments.block_size
        one = spec.of_sequence(context + slack, num_tokens + slack)
        if spec.per_state or spec.per_sequence:
            one *= 2  # States may take half of the budget.
        num_bytes = gpu_budget(memory, one, num_seqs * one, config.settings.gpu_memory_utilization)
    budget = Budget(num_bytes, is_committed=True, is_gpu=True)
    return plan_capacity(config, arguments, budget, spec, context)
