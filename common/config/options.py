"""Merges a model's settings from all sources, and splits them into the core's and the engine's."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from ..errors import LoadError
from ..json_types import is_dict
from ..limits import Limits
from .schema import ModelSpec, Options, Rope, Settings

S = TypeVar("S", bound=msgspec.Struct)

SYNONYMS = {
    "context_length": "max_model_len",
    "max_seq_len": "max_model_len",
    "torch_dtype": "dtype",
    "mem_fraction_static": "gpu_memory_utilization",
    "free_gpu_memory_fraction": "gpu_memory_utilization",
    "max_running_requests": "max_num_seqs",
    "max_batch_size": "max_num_seqs",
    "disable_cuda_graph": "enforce_eager",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "dp_size": "data_parallel_size",
    "limit_mm_data_per_request": "limit_mm_per_prompt",
    "tokenizer_path": "tokenizer",
    "tool_call_parser": "tool_parser",
}
ANTONYMS = {
    "disable_radix_cache": "enable_prefix_caching",
    "no_enable_prefix_caching": "enable_prefix_caching",
    "no_enable_chunked_prefill": "enable_chunked_prefill",
    "no_enforce_eager": "enforce_eager",
}
DTYPES = {
    "auto": None,
    "float": "float32",
    "fp32": "float32",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
}
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
TEXT_FIELDS = frozenset(
    field.name
    for struct in (Settings, Options)
    for field in msgspec.structs.fields(struct)
    if field.type == str | None
)


@dataclass(frozen=True, slots=True)
class ParsedOptions:
    settings: Settings
    rope: Rope
    options: Options
    limits: Limits
    engine_args: dict[str, Any]
    optional_args: frozenset[str]


def parse_options(spec: ModelSpec, defaults: Mapping[str, Any], limits: Limits) -> ParsedOptions:
    """Merge the sources. Each overrides the last: `defaults`, fields, `Options`, `EngineArgs`."""
    entries = [split_option(option) for option in spec.options if option.strip()]
    flags = [(key, value) for key, value, is_flag in entries if is_flag]
    listed = [(key, value) for key, value, _ in entries]
    strict = _canonical([*flags, *spec.engine_args.items()])
    merged = _canonical(
        [*defaults.items(), *spec.fields.items(), *listed, *spec.engine_args.items()]
    )
    settings = _take(merged, Settings())
    rope = _take(merged, Rope())
    options = _take(merged, Options())
    limits = _take(merged, limits)
    return ParsedOptions(settings, rope, options, limits, merged, frozenset(merged.keys() - strict))


def split_option(option: str) -> tuple[str, Any, bool]:
    """Read `key:value`, `key=value`, `--flag` or `--flag=value` as (key, value, is a flag)."""
    option = option.strip()
    is_flag = option.startswith("--")
    ends = [index for mark in (":= " if is_flag else ":=") if (index := option.find(mark)) >= 0]
    end = min(ends, default=len(option))
    key = _snake_case(option[:end])
    if not ends:
        return key, True, is_flag
    text = option[end + 1 :].strip()
    is_text = SYNONYMS.get(key, key) in TEXT_FIELDS
    return key, text if is_text else read_value(text), is_flag


def read_value(text: str) -> Any:
    """The boolean, number or JSON that `text` spells, or else the text."""
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    try:
        return json.loads(text)
    except ValueError:
        return text


def read_engine_args(text: str, source: str) -> dict[str, Any]:
    try:
        args = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{source} is not valid JSON: {error}") from None
    if not is_dict(args):
        raise LoadError(f'{source} must be a JSON object, such as {{"max_num_seqs": 64}}')
    return args


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as the type `kind`, reading quoted numbers and booleans as YAML users mean them."""
    candidates = [value, read_value(value)] if isinstance(value, str) else [value]
    problem = ""
    for candidate in candidates:
        try:
            return msgspec.convert(candidate, kind, strict=False)
        except msgspec.ValidationError as error:
            problem = problem or str(error)
    raise LoadError(f"{name} cannot be {value!r}: {problem}")


def _snake_case(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _canonical(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Rename synonyms to the canonical key, so that the last value wins in any spelling."""
    merged: dict[str, Any] = {}
    for spelling, value in pairs:
        key = _snake_case(spelling)
        if key in ANTONYMS:
            key, value = ANTONYMS[key], not convert(key, value, bool)
        key = SYNONYMS.get(key, key)
        if key == "dtype" and isinstance(value, str):
            name = value.lower().removeprefix("torch.")
            value = DTYPES.get(name, name)
        if key == "max_model_len" and value in (0, -1, "auto"):
            value = None
        if key == "rope_scaling" and isinstance(value, str) and value.startswith("{"):
            value = read_value(value)
        if key.startswith("yarn_") and value == -1:  # llama.cpp's way to leave one unset.
            value = None
        merged[key] = value
    return merged


def _take(merged: dict[str, Any], base: S) -> S:
    """Move the keys that are fields of `base` out of `merged`, onto a copy of `base`."""
    values = {}
    for field in msgspec.structs.fields(base):
        if (value := merged.pop(field.name, None)) not in (None, ""):
            values[field.name] = convert(field.name, value, field.type)
    return msgspec.structs.replace(base, **values)
