"""What becomes of each field of LocalAI's `ModelOptions`, and the YAML key that fills it."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from ..backend_pb2 import ModelOptions


@dataclass(frozen=True, slots=True)
class Setting:
    """Becomes the setting `name`, which each engine translates or warns of."""

    key: str
    name: str


@dataclass(frozen=True, slots=True)
class Read:
    """`read_model_options` reads it into a field of `ModelSpec`."""

    key: str


@dataclass(frozen=True, slots=True)
class Satisfied:
    """Asks for what Enginebay does anyway."""

    key: str
    how: str


@dataclass(frozen=True, slots=True)
class Ignored:
    """No engine has it, so it warns, unless its value is the one that LocalAI sends unasked."""

    key: str
    reason: str
    is_default: Callable[[ModelOptions], bool] | None = None
    """None if that value is zero."""


def _is_from_localai(options: ModelOptions) -> bool:
    """LocalAI fills in its defaults, so its zeros were asked for. Another client's were not."""
    return bool(options.NBatch and options.FlashAttention)


def _is_default_batch(options: ModelOptions) -> bool:
    # 2048 is for Blackwell cards. A model that needs one pass gets as much context as fits.
    is_one_pass = options.Embeddings or options.Reranking or options.EnableScore
    return is_one_pass or options.NBatch in (0, 512, 2048, options.ContextSize)


def _is_default_layers(options: ModelOptions) -> bool:
    return options.NGPULayers == 99999999 or not (options.NGPULayers or _is_from_localai(options))


def _is_default_mmap(options: ModelOptions) -> bool:
    return options.MMap or not _is_from_localai(options) or bool(os.environ.get("XPU"))


LLAMA_CPP = "only llama.cpp has it"
IMAGES = "it is for image generation"
BY_TASK = "the checkpoint and `type` decide what the model does"

# A key is empty if LocalAI makes the value itself.
OPTION_TABLE: dict[str, Setting | Read | Satisfied | Ignored] = {
    "Model": Read("parameters.model"),
    "ModelFile": Read(""),
    "ModelPath": Read(""),
    "Type": Read("type"),
    "ContextSize": Read("context_size"),
    "Options": Read("options"),
    "EngineArgs": Read("engine_args"),
    "LoraAdapter": Read("lora_adapter"),
    "LoraScale": Read("lora_scale"),
    "LoraAdapters": Read("lora_adapters"),
    "LoraScales": Read("lora_scales"),
    "LimitImagePerPrompt": Read("limit_mm_per_prompt.image"),
    "LimitVideoPerPrompt": Read("limit_mm_per_prompt.video"),
    "LimitAudioPerPrompt": Read("limit_mm_per_prompt.audio"),
    "Tokenizer": Setting("parameters.tokenizer", "tokenizer"),
    "MMProj": Setting("mmproj", "mmproj"),
    "MaxModelLen": Setting("max_model_len", "max_model_len"),
    "DType": Setting("dtype", "dtype"),
    "F16Memory": Setting("f16", "f16"),
    "LoadFormat": Setting("load_format", "load_format"),
    "Quantization": Setting("quantization", "quantization"),
    "GPUMemoryUtilization": Setting("gpu_memory_utilization", "gpu_memory_utilization"),
    "TensorParallelSize": Setting("tensor_parallel_size", "tensor_parallel_size"),
    "EnforceEager": Setting("enforce_eager", "enforce_eager"),
    "TrustRemoteCode": Setting("trust_remote_code", "trust_remote_code"),
    "SwapSpace": Setting("swap_space", "swap_space"),
    "DisableLogStatus": Setting("disable_log_stats", "disable_log_stats"),
    "MainGPU": Setting("main_gpu", "main_gpu"),
    "Threads": Setting("threads", "threads"),
    "DraftModel": Setting("draft_model", "draft_model"),
    "CacheTypeKey": Setting("cache_type_k", "cache_type_k"),
    "CacheTypeValue": Setting("cache_type_v", "cache_type_v"),
    "RopeScaling": Setting("rope_scaling", "rope_scaling"),
    "RopeFreqBase": Setting("parameters.rope_freq_base", "rope_freq_base"),
    "RopeFreqScale": Setting("parameters.rope_freq_scale", "rope_freq_scale"),
    "YarnExtFactor": Setting("yarn_ext_factor", "yarn_ext_factor"),
    "YarnAttnFactor": Setting("yarn_attn_factor", "yarn_attn_factor"),
    "YarnBetaFast": Setting("yarn_beta_fast", "yarn_beta_fast"),
    "YarnBetaSlow": Setting("yarn_beta_slow", "yarn_beta_slow"),
    "Seed": Satisfied("", "LocalAI sends the seed again with each request"),
    "CUDA": Satisfied("cuda", "an engine takes a GPU if there is one"),
    "Embeddings": Satisfied("embeddings", BY_TASK),
    "Reranking": Satisfied("reranking", BY_TASK),
    "GrammarTriggers": Satisfied(
        "function.grammar.triggers", "each request's grammar waits for them"
    ),
    "EnableScore": Satisfied("", "Score needs nothing set aside"),
    "NBatch": Ignored(
        "parameters.batch",
        "the engines size their own steps; see max_num_batched_tokens, or SGLang's "
        "chunked_prefill_size",
        _is_default_batch,
    ),
    "NGPULayers": Ignored(
        "gpu_layers",
        "a model is not split by layers; see `device: cpu` or cpu_offload_gb in engine_args",
        _is_default_layers,
    ),
    "MMap": Ignored("mmap", "each engine reads weights in its own way", _is_default_mmap),
    "FlashAttention": Ignored(
        "flash_attention",
        "each engine picks its fastest attention; see attention_backend, or the embedded "
        "engine's attn_implementation",
        lambda options: options.FlashAttention in ("", "auto"),
    ),
    "TensorSplit": Ignored("tensor_split", "GPUs get equal shares; set tensor_parallel_size"),
    "LowVRAM": Ignored("low_vram", "set gpu_memory_utilization or max_model_len instead"),
    "NoKVOffload": Ignored("no_kv_offloading", "the KV cache is on the model's device"),
    "LoraBase": Ignored("lora_base", "an adapter applies to parameters.model"),
    "RMSNormEps": Ignored("rms_norm_eps", "the checkpoint's config.json gives it"),
    "NGQA": Ignored("ngqa", "the checkpoint's config.json gives it"),
    "Overrides": Ignored("overrides", "these are GGUF keys; see vLLM's hf_overrides"),
    "MLock": Ignored("mmlock", LLAMA_CPP),
    "NUMA": Ignored("numa", LLAMA_CPP),
    "NoMulMatQ": Ignored("no_mulmatq", LLAMA_CPP),
    "VocabOnly": Ignored("", LLAMA_CPP),
    "PipelineType": Ignored("diffusers.pipeline_type", IMAGES),
    "SchedulerType": Ignored("diffusers.scheduler_type", IMAGES),
    "IMG2IMG": Ignored("diffusers.img2img", IMAGES),
    "CLIPModel": Ignored("diffusers.clip_model", IMAGES),
    "CLIPSubfolder": Ignored("diffusers.clip_subfolder", IMAGES),
    "CLIPSkip": Ignored("diffusers.clip_skip", IMAGES),
    "ControlNet": Ignored("diffusers.control_net", IMAGES),
    "CFGScale": Ignored("cfg_scale", IMAGES),
    "AudioPath": Ignored("tts.audio_path", "it is for speech"),
    "Proxy": Ignored("", "it is for LocalAI's cloud-proxy backend"),
}
