# pyright: reportMissingImports=false
"""Turns a `ModelConfig` into the keywords of TensorRT-LLM's `LLM`."""

import logging
from collections.abc import Mapping
from typing import Any, get_args

from tensorrt_llm.llmapi.llm_args import TorchLlmArgs, update_llm_args_with_extra_dict
from tensorrt_llm.lora_helper import get_default_trtllm_modules_to_hf_modules

from ...common.config.engine_args import did_you_mean, select_engine_args
from ...common.config.schema import ModelConfig, Settings
from ...common.errors import LoadError
from ..shared.imposed import impose
from ..shared.staged_lora import StagedLora
from ..shared.tokenizer_folder import fitting_tokenizer
from ..shared.versions import describe_mismatch

log = logging.getLogger(__name__)

# The default sampler accepts penalties, seeds, min_p and bad words, and applies none of them.
FULL_SAMPLER = "TRTLLMSampler"
DEFAULT_MAX_NUM_TOKENS = 8192


def read_user_args(config: ModelConfig) -> dict[str, Any]:
    """The model's own engine arguments, checked against the installed release."""
    args = select_engine_args(config, TorchLlmArgs.model_fields)
    speculation = args.get("speculative_config")
    if isinstance(speculation, dict) and "decoding_type" not in speculation:
        del args["speculative_config"]  # vLLM has an argument of this name, in another form.
        log.warning("ignoring speculative_config: TensorRT-LLM's has a decoding_type")
    _check_nested("", args, TorchLlmArgs)
    return args


def build_args(
    config: ModelConfig, user_args: Mapping[str, Any], adapters: Mapping[str, StagedLora]
) -> dict[str, Any]:
    values = _from_settings(config)
    if not user_args.get("speculative_config"):  # Speculation brings samplers of its own.
        values["sampler_type"] = FULL_SAMPLER
    if adapters:
        values["lora_config"] = _lora_config(adapters)
    for name, value in user_args.items():
        is_nested = isinstance(value, dict) and isinstance(values.get(name), dict)
        values[name] = values[name] | value if is_nested else value
    required = {
        "model": config.checkpoint.path,
        "tokenizer": fitting_tokenizer(config),
        "backend": "pytorch",
        "skip_tokenizer_init": False,
        "guided_decoding_backend": "llguidance",
        "num_postprocess_workers": 0,  # They only detokenize, and they return no token ids.
    }
    impose(values, required)
    if missing := values.keys() - TorchLlmArgs.model_fields.keys():
        raise LoadError(describe_mismatch("trtllm", f"it has no argument {min(missing)!r}"))
    return update_llm_args_with_extra_dict({}, values)  # Builds the nested configs.


def _from_settings(config: ModelConfig) -> dict[str, Any]:
    settings = config.settings
    _warn_of_ignored(settings)
    # It does not report the length that it settles on, so it is always given one.
    length = settings.max_model_len or config.checkpoint.window
    if length is None:
        raise LoadError("the checkpoint does not state its context length; set max_model_len")
    is_chunked = settings.enable_chunked_prefill is not False
    kv_cache = {
        "free_gpu_memory_fraction": settings.gpu_memory_utilization,
        "dtype": settings.cache_type_k,
        "enable_block_reuse": settings.enable_prefix_caching,
    }
    values = {
        "max_seq_len": length,
        "max_input_len": length,
        "enable_chunked_prefill": is_chunked,
        "max_num_tokens": None if is_chunked else max(length, DEFAULT_MAX_NUM_TOKENS),
        "max_batch_size": settings.max_num_seqs,
        "dtype": settings.dtype,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "pipeline_parallel_size": settings.pipeline_parallel_size,
        "trust_remote_code": settings.trust_remote_code,
        "load_format": "dummy" if settings.load_format == "dummy" else None,
        "kv_cache_config": _without_unset(kv_cache),
    }
    return _without_unset(values) | ({"cuda_graph_config": None} if settings.enforce_eager else {})


def _warn_of_ignored(settings: Settings) -> None:
    ignored = {
        "data_parallel_size": (settings.data_parallel_size or 1) > 1,
        "quantization": settings.quantization,
        "load_format": settings.load_format not in (None, "auto", "dummy"),
        "enable_prompt_embeds": settings.enable_prompt_embeds,
        "disable_log_stats": settings.disable_log_stats is False,
    }
    for name in filter(ignored.get, ignored):
        log.warning("ignoring %s: TensorRT-LLM has no such setting", name)


def _without_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _lora_config(adapters: Mapping[str, StagedLora]) -> dict[str, Any]:
    # `lora_dir` would name the modules for us, but it takes one adapter only.
    names = {peft: own for own, peft in get_default_trtllm_modules_to_hf_modules().items()}
    targets = {module for adapter in adapters.values() for module in adapter.target_modules}
    if unknown := targets - names.keys():
        raise LoadError(
            f"TensorRT-LLM cannot apply LoRA to {min(unknown)}; merge the adapter into the model"
        )
    return {
        "lora_target_modules": sorted(names[module] for module in targets),
        "max_lora_rank": max(adapter.rank for adapter in adapters.values()),
        "max_loras": len(adapters),
        "max_cpu_loras": len(adapters),
    }


def _check_nested(path: str, values: Mapping[str, Any], model: Any) -> None:
    for key, value in values.items():
        if key not in model.model_fields:
            hint = did_you_mean(key, model.model_fields) or "; remove it"
            raise LoadError(f"{key!r} is not a field of TensorRT-LLM's {path}{hint}")
        annotation = model.model_fields[key].annotation
        nested = [member for member in (annotation, *get_args(annotation)) if _is_model(member)]
        if isinstance(value, dict) and len(nested) == 1:
            _check_nested(f"{path}.{key}".lstrip("."), value, nested[0])


def _is_model(annotation: Any) -> bool:
    return hasattr(annotation, "model_fields")
