"""Decides what becomes of an argument that is not one of the common settings."""

import difflib
import logging
from collections.abc import Collection, Iterable
from typing import Any

from ..errors import LoadError
from .options import ANTONYMS, SYNONYMS
from .schema import ModelConfig, Options, Settings

log = logging.getLogger(__name__)

NEAR = 0.8
"""How alike two names must be for one to pass as a slip for the other: four letters in five."""

# A model's YAML must survive a change of engine, so another engine's tuning only warns. Keys
# that change what the model answers (hf_overrides, rope_scaling) are left out on purpose.
TUNING_KEYS = {
    "transformers": """
        device kv_cache_memory_bytes max_num_batched_tokens block_size num_speculative_tokens
        attn_implementation pack_weights
    """,
    "vllm": """
        max_num_batched_tokens kv_cache_memory_bytes kv_cache_dtype block_size swap_space
        cpu_offload_gb num_gpu_blocks_override speculative_config compilation_config
        attention_backend attention_config async_scheduling scheduling_policy
        distributed_executor_backend disable_custom_all_reduce enable_expert_parallel
        data_parallel_size_local data_parallel_address data_parallel_rpc_port data_parallel_backend
        data_parallel_rank data_parallel_start_rank max_seq_len_to_capture cudagraph_capture_sizes
        max_cudagraph_capture_size long_prefill_token_threshold max_num_partial_prefills
        prefix_caching_hash_algo calculate_kv_scales disable_cascade_attn disable_sliding_window
        mm_processor_cache_gb skip_mm_profiling mm_encoder_tp_mode max_logprobs enable_lora
        max_loras max_lora_rank max_cpu_loras structured_outputs_config guided_decoding_backend
        kv_transfer_config ec_transfer_config enable_log_requests disable_log_requests
        enable_sleep_mode download_dir tokenizer_mode generation_config seed
        enable_auto_tool_choice served_model_name num_scheduler_steps
    """,
    "sglang": """
        max_total_tokens chunked_prefill_size max_prefill_tokens schedule_policy page_size
        schedule_conservativeness attention_backend prefill_attention_backend
        decode_attention_backend sampling_backend grammar_backend kv_cache_dtype cuda_graph_max_bs
        cuda_graph_bs enable_torch_compile torch_compile_max_bs enable_mixed_chunk
        disable_overlap_schedule enable_dp_attention ep_size moe_runner_backend
        speculative_algorithm speculative_draft_model_path speculative_num_steps
        speculative_num_draft_tokens speculative_eagle_topk enable_hierarchical_cache hicache_ratio
        stream_interval num_continuous_decode_steps sleep_on_idle watchdog_timeout random_seed
        log_level enable_metrics device lora_backend max_loras_per_batch
    """,
    "trtllm": """
        max_num_tokens max_input_len kv_cache_config cuda_graph_config scheduler_config
        moe_expert_parallel_size moe_config context_parallel_size attn_backend enable_attention_dp
        disable_overlap_scheduler speculative_config cache_transceiver_config
    """,
}


def select_engine_args(config: ModelConfig, accepted: Collection[str]) -> dict[str, Any]:
    """The arguments that the running engine takes. Each other one warns or fails the load."""
    selected: dict[str, Any] = {}
    for key, value in config.engine_args.items():
        owners = [engine for engine, keys in TUNING_KEYS.items() if key in keys.split()]
        if key in accepted:
            selected[key] = value
        elif key.startswith("no_") and key[3:] in accepted and value is True:
            selected[key[3:]] = False
        elif config.engine in owners:
            log.warning("ignoring %r: this version of %s does not take it", key, config.engine)
        elif owners:
            log.warning("ignoring %r: it tunes %s, not %s", key, owners[0], config.engine)
        elif key in config.optional_args:
            log.warning("ignoring the unknown option %r%s", key, _hint(config, key, accepted))
        else:
            raise LoadError(
                f"{key!r} is not an argument of the {config.engine} engine"
                f"{_hint(config, key, accepted) or '; remove it'}"
            )
    return selected


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to end an error message with, or nothing if no name is near."""
    names = {_letters(name): name for name in known}
    letters = _letters(word)
    # In a short word two swapped letters score low, so the same letters in any order count too.
    matches = difflib.get_close_matches(letters, names, n=1, cutoff=NEAR) or [
        name for name in names if sorted(name) == sorted(letters)
    ]
    return f"; did you mean {names[matches[0]]!r}?" if matches else ""


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _hint(config: ModelConfig, key: str, accepted: Iterable[str]) -> str:
    ours = (Settings, Options, type(config.limits))
    fields = [name for struct in ours for name in struct.__struct_fields__]
    return did_you_mean(key, [*accepted, *fields, *SYNONYMS, *ANTONYMS])
