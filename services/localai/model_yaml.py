"""Reads LocalAI's model YAML into a `ModelSpec`, through the `ModelOptions` that it would send."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...backends import SCRIPTED
from ...common.config.engine_args import did_you_mean
from ...common.config.schema import ModelSpec
from ...common.engine import Sampling
from .backend_names import FORCED_TYPES, engine_of
from .backend_pb2 import ModelOptions
from .model_options import read_model_options
from .yaml_file import Value, read_yaml

log = logging.getLogger(__name__)


def _list_of(read: Callable[[Value], Any]) -> Callable[[Value], list[Any]]:
    return lambda value: [read(item) for item in value.items() if not item.is_null]


def _read_option(value: Value) -> str:
    """`- tool_parser: hermes` is a mapping to YAML, but its author meant `tool_parser:hermes`."""
    if not value.is_mapping:
        return value.text()
    pairs = value.mapping()
    if len(pairs) != 1:
        value.fail("each entry of options must be one `- key:value`")
    ((key, setting),) = pairs.items()
    text = json.dumps(setting.json()) if setting.is_mapping or setting.is_list else setting.text()
    value.warn_of_go(f"put it in quotes, as '{key}:{text}'")
    return f"{key}:{text}"


def _read_engine_args(value: Value) -> str:
    return json.dumps({name: argument.json() for name, argument in value.mapping().items()})


FIELDS: dict[str, tuple[str, Callable[[Value], Any]]] = {
    "parameters.model": ("Model", Value.text),
    "parameters.tokenizer": ("Tokenizer", Value.text),
    "type": ("Type", Value.text),
    "context_size": ("ContextSize", Value.integer),
    "max_model_len": ("MaxModelLen", Value.integer),
    "dtype": ("DType", Value.text),
    "f16": ("F16Memory", Value.boolean),
    "load_format": ("LoadFormat", Value.text),
    "quantization": ("Quantization", Value.text),
    "gpu_memory_utilization": ("GPUMemoryUtilization", Value.number),
    "tensor_parallel_size": ("TensorParallelSize", Value.integer),
    "enforce_eager": ("EnforceEager", Value.boolean),
    "trust_remote_code": ("TrustRemoteCode", Value.boolean),
    "swap_space": ("SwapSpace", Value.integer),
    "disable_log_stats": ("DisableLogStatus", Value.boolean),
    "main_gpu": ("MainGPU", Value.text),
    "threads": ("Threads", Value.integer),
    "limit_mm_per_prompt.image": ("LimitImagePerPrompt", Value.integer),
    "limit_mm_per_prompt.video": ("LimitVideoPerPrompt", Value.integer),
    "limit_mm_per_prompt.audio": ("LimitAudioPerPrompt", Value.integer),
    "lora_adapter": ("LoraAdapter", Value.text),
    "lora_scale": ("LoraScale", Value.number),
    "lora_adapters": ("LoraAdapters", _list_of(Value.text)),
    "lora_scales": ("LoraScales", _list_of(Value.number)),
    "options": ("Options", _list_of(_read_option)),
    "engine_args": ("EngineArgs", _read_engine_args),
}
# LocalAI sends these with each request. Over HTTP they apply where the request is silent.
SAMPLING: dict[str, tuple[str, Callable[[Value], float]]] = {
    "parameters.temperature": ("temperature", Value.number),
    "parameters.top_k": ("top_k", Value.integer),
    "parameters.top_p": ("top_p", Value.number),
    "parameters.min_p": ("min_p", Value.number),
    "parameters.typical_p": ("typical_p", Value.number),
    "parameters.max_tokens": ("max_tokens", Value.integer),
    "parameters.seed": ("seed", Value.integer),
    "parameters.repeat_penalty": ("repetition_penalty", Value.number),
    "parameters.repeat_last_n": ("repetition_window", Value.integer),
    "parameters.frequency_penalty": ("frequency_penalty", Value.number),
    "parameters.presence_penalty": ("presence_penalty", Value.number),
}
# In LocalAI, zero or less turns these off, as a negative number does the seed.
OFF_AT_ZERO = ("top_k", "top_p", "max_tokens", "repetition_penalty", "repetition_window")
SECTIONS = ("parameters", "limit_mm_per_prompt", "template")

# The rest of LocalAI's schema, by what to tell someone who set it.
HARMLESS = """
    name backend description usage debug embeddings reranking known_usecases cuda grpc
    known_input_modalities known_output_modalities pinned template.use_tokenizer_template
"""
FOR_FRONTEND = """
    parameters.tfz parameters.n parameters.echo parameters.ignore_eos parameters.logit_bias
    parameters.logprobs parameters.top_logprobs parameters.encoding_format parameters.pooling
    parameters.pooling_half_life_tokens template.chat template.chat_message template.completion
    template.edit template.function template.multimodal template.reply_prefix
    template.join_chat_messages_by_character system_prompt roles stopwords cutstrings trimspace
    trimsuffix extract_regex grammar mirostat mirostat_eta mirostat_tau function reasoning
    reasoning_effort chat_template_kwargs compression feature_flags artifacts download_files alias
    disabled concurrency_groups limits mcp agent pii pii_detection router proxy mitm pipeline
"""
FOR_OTHER_BACKENDS = """
    parameters.batch parameters.n_keep parameters.rope_freq_base parameters.rope_freq_scale
    parameters.language parameters.translate parameters.negative_prompt parameters.clip_skip
    parameters.negative_prompt_scale gpu_layers mmap mmlock low_vram numa no_mulmatq tensor_split
    flash_attention no_kv_offloading cache_type_k cache_type_v rms_norm_eps ngqa rope_scaling
    yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow prompt_cache_path
    prompt_cache_all prompt_cache_ro draft_model n_draft mmproj lora_base overrides diffusers step
    cfg_scale tts
"""
KNOWN_KEYS = frozenset(
    [*FIELDS, *SAMPLING, *f"{HARMLESS} {FOR_FRONTEND} {FOR_OTHER_BACKENDS}".split()]
)


def read_model_yaml(path: Path, engine: str) -> ModelSpec:
    """Relative paths in the file start from its folder, which stands for the models folder."""
    root = _only_model(read_yaml(path))
    values = _flatten(root)
    fields = {field: read(values[key]) for key, (field, read) in FIELDS.items() if key in values}
    if not fields.get("Model"):
        stray = next((value for key, value in values.items() if _leaf(key) == "model"), root)
        stray.fail("no model is named; it goes under `parameters:`, indented, as `model: ID`")
    _warn_of_unused(path, values)
    if backend := values.get("backend"):
        _check_backend(backend, engine)
        fields["Type"] = FORCED_TYPES.get(backend.text().lower(), fields.get("Type"))

    models_dir = str(path.absolute().parent)
    model_file = os.path.join(models_dir, fields["Model"])
    spec = read_model_options(ModelOptions(**fields, ModelPath=models_dir, ModelFile=model_file))
    name = values["name"].text() if "name" in values else ""
    return replace(spec, name=name, sampling_defaults=_read_sampling(values))


def _read_sampling(values: dict[str, Value]) -> dict[str, float | None]:
    sampling: dict[str, float | None] = {}
    for key, (name, read) in SAMPLING.items():
        if key in values:
            number = read(values[key])
            is_off = number < 0 if name == "seed" else number <= 0 and name in OFF_AT_ZERO
            sampling[name] = getattr(Sampling(), name) if is_off else number
    return sampling


def _only_model(root: Value) -> Value:
    first, *others = (root.items() if root.is_list else None) or [root]
    if others:
        others[0].fail("a second model starts here; one process serves one, so give it a file")
    return first


def _flatten(root: Value) -> dict[str, Value]:
    """The values that are set, by dotted key."""
    values = {}
    for name, value in root.mapping().items():
        if "." in name:
            value.fail(f"YAML has no dotted keys; nest {name} under {name.partition('.')[0]}:")
        is_section = name in SECTIONS and not value.is_null
        values |= {
            entry.key: entry for entry in (value.mapping().values() if is_section else [value])
        }
    return {key: value for key, value in values.items() if not value.is_null}


def _warn_of_unused(path: Path, values: dict[str, Value]) -> None:
    for key, value in values.items():
        if key not in KNOWN_KEYS:
            value.warn(f"ignoring {key!r}, which is not a key of LocalAI's{_hint(key)}")
    if keys := [key for key in values if key in FOR_OTHER_BACKENDS.split()]:
        log.warning("%s: ignoring what is meant for other backends: %s", path, ", ".join(keys))
    if keys := [key for key in values if key in FOR_FRONTEND.split()]:
        log.warning(
            "%s: LocalAI itself applies %s; a client that bypasses it must send its own",
            path,
            ", ".join(keys),
        )


def _hint(key: str) -> str:
    misplaced = sorted(known for known in KNOWN_KEYS if _leaf(known) == _leaf(key).lower())
    if misplaced:
        return f"; did you mean {misplaced[0]!r}?"
    section = key.rpartition(".")[0]
    siblings = [_leaf(known) for known in KNOWN_KEYS if known.rpartition(".")[0] == section]
    return did_you_mean(_leaf(key), sorted([*siblings, *SECTIONS]))


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _check_backend(backend: Value, engine: str) -> None:
    name = backend.text()
    named = engine_of(name)
    if named == engine or engine == SCRIPTED or not name:
        return
    advice = f"pass --engine {named} to follow the file" if named else "no engine has that name"
    backend.warn(f"backend is {name!r}, but this runs on {engine}; {advice}")
