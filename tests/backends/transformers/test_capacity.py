"""The KV budget and what it holds, for the shapes of real cards and models."""

from types import SimpleNamespace

import pytest

from enginebay.backends.transformers.batch.cache_spec import CacheSpec
from enginebay.backends.transformers.loop.arguments import Arguments
from enginebay.backends.transformers.loop.capacity import (
    Budget,
    GpuMemory,
    gpu_budget,
    plan_capacity,
)
from enginebay.common.config.schema import Settings
from enginebay.common.errors import LoadError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CARDS = {"RTX 4060": 8188, "RTX 4060 Ti": 16380, "RTX 4090": 24564, "H100": 81559}
"""In MiB, as nvidia-smi shows them."""
DRIVER_BYTES, STEP_BYTES = 500 * MIB, 400 * MIB
MODELS = {
    "SmolLM2-135M": (0.135e9, 30 * 3 * 64, 8192),
    "Qwen3-0.6B": (0.6e9, 28 * 8 * 128, 40960),
    "Llama-3.2-3B": (3.21e9, 28 * 8 * 128, 131072),
    "Qwen2.5-7B": (7.62e9, 28 * 4 * 128, 32768),
    "Llama-3.1-8B": (8.03e9, 32 * 8 * 128, 131072),
}
"""Parameters, numbers in a token's keys, and the context."""
GEMMA_3_4B = CacheSpec(per_token=5 * 8 * KIB, per_window_token=29 * 8 * KIB, window=1024)
"""In float32."""


def plan(spec, num_bytes, context, **settings):
    checkpoint = SimpleNamespace(window=context)
    config = SimpleNamespace(checkpoint=checkpoint, settings=Settings(**settings))
    capacity = plan_capacity(config, Arguments(), Budget(num_bytes, is_committed=True), spec)
    assert capacity.num_bytes <= num_bytes
    return capacity


def budget_for(card, model, utilization=None):
    """The budget, the tokens that it holds, and the memory that is then still free."""
    num_parameters, key_size, context = MODELS[model]
    total, weights, per_token = CARDS[card] * MIB, int(2 * num_parameters), 4 * key_size
    free = total - DRIVER_BYTES - weights
    memory = GpuMemory(total=total, free=free, weights=weights, step=STEP_BYTES)
    num_bytes = gpu_budget(memory, context * per_token, 256 * context * per_token, utilization)
    return num_bytes, num_bytes // per_token, free - num_bytes


@pytest.mark.parametrize(
    ("card", "model", "min_tokens", "max_gib"),
    [
        ("RTX 4060", "Llama-3.2-3B", 8000, 1),
        ("RTX 4060 Ti", "Qwen2.5-7B", 8000, 1),
        ("RTX 4090", "SmolLM2-135M", 4 * 8192, 1.1),
        ("H100", "SmolLM2-135M", 4 * 8192, 1.1),
        ("RTX 4090", "Qwen3-0.6B", 40960, 5),
        ("RTX 4090", "Llama-3.1-8B", 50000, 8),
        ("H100", "Llama-3.1-8B", 64 * 3000, 32),
    ],
)
def test_the_gpu_budget_serves_what_fits_and_hoards_nothing(card, model, min_tokens, max_gib):
    num_bytes, num_tokens, left = budget_for(card, model)
    assert num_tokens >= min_tokens
    assert num_bytes <= max_gib * GIB
    assert left > STEP_BYTES


def test_utilization_is_this_processes_share_of_the_gpu():
    num_bytes, _, _ = budget_for("H100", "Llama-3.1-8B", utilization=0.5)
    assert num_bytes + 16.06e9 + STEP_BYTES == pytest.approx(CARDS["H100"] * MIB / 2)
    assert budget_for("H100", "Llama-3.1-8B", utilization=0.1)[0] == 0
    assert budget_for("H100", "Llama-3.1-8B", utilization=1)[2] > STEP_BYTES


def test_sliding_layers_are_charged_only_for_their_windows():
    assert plan(GEMMA_3_4B, 2 * GIB, 131072).context_length > 38000
    assert plan(GEMMA_3_4B, 7 * GIB, 131072).context_length == 131072
    mistral = CacheSpec(per_window_token=128 * KIB, window=4096)
    assert plan(mistral, GIB, 32768).context_length == 32768


def test_a_prompt_that_is_not_split_needs_all_of_its_sliding_keys_at_once():
    capacity = plan(GEMMA_3_4B, 2 * GIB, 131072, enable_chunked_prefill=False)
    assert (capacity.context_length, capacity.window) == (7696, 0)


def test_each_running_sequence_has_two_slots_of_state_and_some_are_left_for_snapshots():
    qwen_3_5 = CacheSpec(per_token=24 * KIB, per_state=20 * MIB)
    capacity = plan(qwen_3_5, 2 * GIB, 32768)
    assert (capacity.max_num_seqs, capacity.num_states, capacity.context_length) == (22, 51, 32768)
    with pytest.raises(LoadError, match="raise kv_cache_memory_bytes"):
        plan(qwen_3_5, 30 * MIB, 32768)
