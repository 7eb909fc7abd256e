"""What becomes of the settings in a YAML that was written for LocalAI's llama-cpp backend."""

import re
from collections.abc import Iterator

from ....common.config.engine_args import is_known_key
from ....common.config.options import split_option
from ....common.gguf.header import is_gguf
from ..backend_pb2 import ModelOptions

# These change only llama.cpp's speed or memory, or ask for what Enginebay does anyway.
QUIET_OPTIONS = re.compile(
    r"""(use_)?jinja | gpu | (n_)?parallel | (n_)?cache_reuse | cache_ram | warmup | verbosity
    | spec_\w+ | speculative_type | draft_(?!model$)\w+ | ngram_\w+ | lookup_cache_\w+ | fit(_\w+)?
    | (n_)?rs_seq | slot_prompt_similarity | sps | swa_full | cont(inuous)?_batching
    | check_tensors | no_op_offload | split_mode | sm | kv_unified | unified_kv
    | (n_)?ctx_checkpoints | checkpoint_\w+ | cache_idle_slots | idle_slots_cache | (n_)?ubatch
    | (n_)?threads_batch | (use_)?direct_io | mmproj_(use_gpu|offload) | (n_)?cpu_moe
    | override_tensor | tensor_buft_overrides""",
    re.VERBOSE,
)
UNASKED = ("use_jinja", "cache_reuse", "gpu", "parallel")
"""LocalAI adds these itself, under the name llama-cpp."""
QUIET_FIELDS = """
    F16Memory MMap MLock NUMA LowVRAM NoMulMatQ NoKVOffload NGPULayers NBatch FlashAttention
    MainGPU TensorSplit CacheTypeKey CacheTypeValue DraftModel Type
"""
# Enginebay has only the value given here, which is llama.cpp's default.
FIXED_OPTIONS = {
    "context_shift": False,
    "prefill_assistant": True,
    "enable_reasoning": True,
    "reasoning_budget": -1,
    "image_min_tokens": -1,
    "image_max_tokens": -1,
    "grpc_servers": "",
    "rpc_servers": "",
}
FIXED_FIELDS = {"Overrides": "overrides", "RMSNormEps": "rms_norm_eps", "NGQA": "ngqa"}
NORMALIZE_KEYS = ("embd_normalize", "embedding_normalize")
NORMS = {2: "normalize:true", -1: "normalize:false"}


def names_gguf(options: ModelOptions) -> bool:
    """The file may not be there yet, and a few have another suffix."""
    path = options.ModelFile or options.Model
    return path.lower().endswith(".gguf") or is_gguf(path)


def translate(options: ModelOptions) -> ModelOptions:
    """The same model, without what only llama.cpp would read."""
    translated = ModelOptions()
    translated.CopyFrom(options)
    if not names_gguf(options):  # Another engine may have an argument that looks like llama.cpp's.
        translated.Options[:] = [o for o in options.Options if split_option(o)[0] not in UNASKED]
        return translated
    kept = filter(None, map(_translate, options.Options))
    translated.Options[:] = [*(["task:rerank"] if options.Reranking else []), *kept]
    for name in QUIET_FIELDS.split():
        translated.ClearField(name)  # pyright: ignore[reportArgumentType]
    return translated


def find_unserved(options: ModelOptions) -> Iterator[str]:
    """The settings with which llama.cpp would answer differently, and that Enginebay lacks."""
    yield from (key for name, key in FIXED_FIELDS.items() if getattr(options, name))
    is_pooled_by_localai = "pooling:none" in options.Options
    for option in options.Options:
        key, value, _ = split_option(option)
        is_own_flag = option.startswith("-") and not (
            is_known_key(key) or QUIET_OPTIONS.fullmatch(key)
        )
        is_own_norm = key in NORMALIZE_KEYS and value not in tuple(NORMS)
        is_changed = key in FIXED_OPTIONS and value != FIXED_OPTIONS[key]
        if (is_own_norm and not is_pooled_by_localai) or is_changed or is_own_flag:
            yield option


def _translate(option: str) -> str | None:
    key, value, _ = split_option(option)
    if QUIET_OPTIONS.fullmatch(key):
        return None
    if key in NORMALIZE_KEYS:
        return NORMS.get(value) if isinstance(value, int) else None
    if key in ("pooling", "pooling_type"):
        return "task:rerank" if value == "rank" else f"pooling:{value}"
    if key == "reasoning_format" and value in ("auto", "deepseek", "deepseek-legacy"):
        return None  # To llama.cpp, each means the format that the template has.
    is_gpu_list = key in ("device", "devices") and value not in ("cpu", "auto")
    return None if is_gpu_list or FIXED_OPTIONS.get(key, object()) == value else option
