# pyright: reportMissingImports=false
"""Turns a `ModelConfig` into vLLM's engine arguments."""

import dataclasses
import logging
import sys
from collections.abc import Mapping
from importlib import metadata
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from vllm.config import VllmConfig
from vllm.config.lora import MaxLoRARanks
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.platforms import current_platform

from ...common.config.engine_args import did_you_mean, select_engine_args
from ...common.config.options import convert, read_value
from ...common.config.schema import ModelConfig
from ...common.errors import LoadError
from ..shared.imposed import impose
from ..shared.staged_lora import StagedLora
from ..shared.tokenizer_folder import fitting_tokenizer
from ..shared.versions import describe_mismatch
from .environment import has_older_runner, needs_rules_processor
from .pooling import bare_checkpoint, pooler_config

log = logging.getLogger(__name__)

SAME_NAME = (
    *("dtype", "gpu_memory_utilization", "max_num_seqs", "enforce_eager", "enable_prompt_embeds"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("quantization", "load_format", "trust_remote_code", "disable_log_stats"),
    *("limit_mm_per_prompt", "mm_processor_kwargs"),
)
# vLLM turns these on wherever they are safe. Forced on, as LocalAI asks for every model, they
# corrupt the output of an encoder, so only "off" is passed on.
AUTOMATIC = ("enable_prefix_caching", "enable_chunked_prefill")
LONGEST_THAT_FITS = -1
NUM_DRAFT_TOKENS = 3
"""vLLM has no default. This is SGLang's."""
METHODS_WITHOUT_DRAFT = ("ngram", "ngram_gpu", "suffix")
PLUGINS = {"bitsandbytes": "vllm-bnb-plugin"}


def read_user_args(config: ModelConfig) -> dict[str, Any]:
    """The model's own engine arguments, checked against the installed release."""
    _check_plugins(config)
    hints = _hints(AsyncEngineArgs)
    return {
        name: _checked(name, value, hints[name])
        for name, value in select_engine_args(config, hints).items()
        if value is not None
    }


def build_args(
    config: ModelConfig, user_args: Mapping[str, Any], adapters: Mapping[str, StagedLora]
) -> AsyncEngineArgs:
    hints = _hints(AsyncEngineArgs)
    values = _defaults(config, adapters) | dict(user_args)
    if config.adapters and values.get("nnodes", 1) > 1:  # Every rank would open node 0's copy.
        raise LoadError("vLLM takes no LoRA adapter with nnodes; merge it into the model")
    if draft := config.settings.draft_model:
        values["speculative_config"] = _with_draft(values.get("speculative_config") or {}, draft)
    if needs_rules_processor(config):
        module = "older_rules" if has_older_runner() else "generation_rules"
        processor = f"{__package__}.{module}:RulesProcessor"
        values["logits_processors"] = [*values.get("logits_processors", ()), processor]
        if obstacle := _obstacle_to_rules(values):
            raise LoadError(
                f"vLLM cannot apply the checkpoint's {', '.join(config.generation_rules.in_force)} "
                f"{obstacle}, or set the option sampling_defaults:false"
            )
    impose(values, _required(config, adapters))
    if missing := values.keys() - hints.keys():
        raise LoadError(describe_mismatch("vllm", f"it has no argument {min(missing)!r}"))
    args = AsyncEngineArgs(**values)
    # It builds only some of its nested configs from dictionaries; its command line does the rest.
    for name in values:
        if isinstance(value := getattr(args, name), dict) and (nested := _dataclass(hints[name])):
            setattr(args, name, nested(**value))
    return args


def _obstacle_to_rules(values: Mapping[str, Any]) -> str | None:
    if values.get("speculative_config"):
        return "with speculation; turn that off"
    size = values.get("data_parallel_size", 1)
    is_spread = values.get("data_parallel_size_local", size) < size
    if is_spread and values.get("nnodes", 1) == 1 and values.get("data_parallel_backend") != "ray":
        return "on replicas that `vllm serve` starts; run Enginebay on each node, with nnodes"
    return None


def _check_plugins(config: ModelConfig) -> None:
    """vLLM has moved some formats out to plug-ins, and without one it calls the format unknown."""
    stored = config.checkpoint.text_config.get("quantization_config") or {}
    wanted = {config.settings.quantization, config.settings.load_format, stored.get("quant_method")}
    installed = {plugin.name for plugin in metadata.entry_points(group="vllm.general_plugins")}
    if missing := (wanted & PLUGINS.keys()) - installed - set(get_args(QuantizationMethods)):
        method = min(missing)
        raise LoadError(
            f"vLLM needs a plug-in for {method}; run "
            f"`uv pip install --python {sys.executable} {PLUGINS[method]}`, "
            "or use the transformers engine"
        )


def _defaults(config: ModelConfig, adapters: Mapping[str, StagedLora]) -> dict[str, Any]:
    settings = config.settings
    # Statistics cost time on every step, and the core keeps its own.
    values: dict[str, Any] = {"disable_log_stats": True, "use_tqdm_on_load": False}
    values |= {name: value for name in SAME_NAME if (value := getattr(settings, name)) is not None}
    values |= {name: False for name in AUTOMATIC if getattr(settings, name) is False}
    if settings.cache_type_k:
        values["kv_cache_dtype"] = settings.cache_type_k
    num_ranks = (settings.tensor_parallel_size or 1) * (settings.pipeline_parallel_size or 1)
    if num_ranks > 1 and current_platform.is_cpu():
        values["worker_cls"] = f"{__package__}.cpu_worker.Worker"
    if length := _max_model_len(config):
        values["max_model_len"] = length
    if adapters:
        rank = max(adapter.rank for adapter in adapters.values())
        ranks = [allowed for allowed in get_args(MaxLoRARanks) if allowed >= rank]
        if not ranks:
            raise LoadError(
                f"vLLM takes LoRA adapters up to rank {max(get_args(MaxLoRARanks))}, and this "
                f"model's add up to {rank}; load fewer, or merge one into the model"
            )
        values |= {"max_lora_rank": min(ranks), "max_loras": len(adapters)}
    return values


def _with_draft(speculation: dict[str, Any], draft: str) -> dict[str, Any]:
    """vLLM tells a small model from an EAGLE or Medusa head itself, so no method is set."""
    if "model" in speculation or speculation.get("method") in METHODS_WITHOUT_DRAFT:
        log.warning("ignoring draft_model: speculative_config already says where drafts come from")
        return speculation
    return {"model": draft, "num_speculative_tokens": NUM_DRAFT_TOKENS} | speculation


def _max_model_len(config: ModelConfig) -> int | None:
    checkpoint, length = config.checkpoint, config.settings.max_model_len
    if checkpoint.task == "generate":
        return length or LONGEST_THAT_FITS
    window = checkpoint.window
    if length and window and length > window:
        log.warning("max_model_len is %d, but this model reads %d tokens at most", length, window)
    wanted = length or checkpoint.pooling.max_length
    return min(wanted, window) if wanted and window else wanted


def _required(config: ModelConfig, adapters: Mapping[str, StagedLora]) -> dict[str, Any]:
    values: dict[str, Any] = {"model": config.checkpoint.path, "tokenizer": config.tokenizer_path}
    if config.checkpoint.task == "generate":
        values |= {
            "runner": "generate",
            "tokenizer": fitting_tokenizer(config),
            "skip_tokenizer_init": False,
            "logprobs_mode": "raw_logprobs",
            # Grammars are llguidance's, and they span the reasoning too.
            "structured_outputs_config": {"backend": "guidance", "reasoning_parser": ""},
        }
    else:
        values |= {
            "runner": "pooling",
            "model": bare_checkpoint(config),
            "pooler_config": pooler_config(config),
        }
    if adapters:
        values["enable_lora"] = True
    return values


def _checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type that vLLM declares, which its argument class does not enforce."""
    members = _members(hint)
    if all(member in (int, float, bool, NoneType) for member in members):
        return convert(name, value, hint)
    if name == "log_level":  # SGLang has the same argument, in lower case.
        return str(value).upper()
    # A few configs are declared as plain dictionaries, and built later under the same name.
    nested = _dataclass(hint) or _dataclass(_hints(VllmConfig).get(name))
    if nested is None:
        is_choice = get_origin(hint) is Literal
        return convert(name, value, hint) if is_choice else value
    value = read_value(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise LoadError(f"{name} must be a mapping of {nested.__name__}'s fields, not {value!r}")
    _check_keys(name, value, nested)
    return value


def _check_keys(path: str, values: Mapping[str, Any], config_class: type) -> None:
    hints = _hints(config_class)
    for key, value in values.items():
        if key not in hints:
            hint = did_you_mean(key, hints) or "; remove it"
            raise LoadError(f"{key!r} is not a field of vLLM's {path}{hint}")
        if isinstance(value, dict) and (nested := _dataclass(hints[key])):
            _check_keys(f"{path}.{key}", value, nested)


def _hints(config_class: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(config_class)}


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _dataclass(hint: Any) -> Any:
    return next((member for member in _members(hint) if dataclasses.is_dataclass(member)), None)
