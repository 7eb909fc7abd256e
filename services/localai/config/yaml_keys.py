"""The keys of LocalAI's model YAML: how each is read, or what to tell someone who set it."""

import json
import logging
from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from ....common.config.engine_args import did_you_mean, level_of
from ....common.engine import Sampling
from ..backend_pb2 import ModelOptions
from .option_table import OPTION_TABLE
from .yaml_file import Value

log = logging.getLogger(__name__)

SCALAR_READERS: dict[int, Callable[[Value], Any]] = {
    FieldDescriptor.TYPE_STRING: Value.text,
    FieldDescriptor.TYPE_INT32: Value.integer,
    FieldDescriptor.TYPE_FLOAT: Value.number,
    FieldDescriptor.TYPE_BOOL: Value.boolean,
}
SECTIONS = ("parameters", "limit_mm_per_prompt", "template", "diffusers", "tts")
FIELDS = {
    row.key: field
    for field in ModelOptions.DESCRIPTOR.fields
    if (row := OPTION_TABLE[field.name]).key and field.type in SCALAR_READERS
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

# The rest of LocalAI's schema, by what to tell someone who set it.
HARMLESS = """
    name backend description usage debug known_usecases grpc known_input_modalities
    known_output_modalities pinned template.use_tokenizer_template diffusers.cuda
    parameters.f16 parameters.mmap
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
    parameters.n_keep parameters.language parameters.translate parameters.negative_prompt
    parameters.clip_skip parameters.negative_prompt_scale prompt_cache_path prompt_cache_all
    prompt_cache_ro n_draft step diffusers.enable_parameters tts.voice tts.voice_cloning
"""
# Of the keys that Enginebay does not read, those whose shape LocalAI insists on.
LISTS = """
    stopwords cutstrings trimspace trimsuffix extract_regex known_usecases known_input_modalities
    known_output_modalities download_files concurrency_groups
"""
MAPPINGS = "roles function reasoning chat_template_kwargs feature_flags grpc mcp agent limits"
RETIRED = {f"template.{kind}": "template.multimodal" for kind in ("image", "video", "audio")}
KNOWN_KEYS = frozenset(
    [*FIELDS, *SAMPLING, *f"{HARMLESS} {FOR_FRONTEND} {FOR_OTHER_BACKENDS}".split()]
)


def flatten(root: Value) -> dict[str, Value]:
    """The values that are set, by dotted key."""
    values = {}
    for name, value in root.mapping().items():
        if "." in name:
            section = name.partition(".")[0]
            value.note_misread(f"YAML has no dotted keys; nest {name} under {section}:")
            continue
        is_section = name in SECTIONS and not value.is_null
        values |= {
            entry.key: entry for entry in (value.mapping().values() if is_section else [value])
        }
    return {key: value for key, value in values.items() if not value.is_null}


def read_fields(values: dict[str, Value]) -> dict[str, Any]:
    """By their names in `ModelOptions`."""
    return {
        field.name: _reader_of(field)(values[key]) for key, field in FIELDS.items() if key in values
    }


def read_sampling(values: dict[str, Value]) -> dict[str, float | None]:
    sampling: dict[str, float | None] = {}
    for key, (name, read) in SAMPLING.items():
        if key in values:
            number = read(values[key])
            is_off = number < 0 if name == "seed" else number <= 0 and name in OFF_AT_ZERO
            sampling[name] = getattr(Sampling(), name) if is_off else number
    return sampling


def check_unread(values: dict[str, Value]) -> None:
    """Report the keys that neither Enginebay nor LocalAI will use as they are."""
    for key, value in values.items():
        if key in LISTS.split() and not value.is_list:
            value.note_refused("write it as a list, such as [a, b]")
        if key in MAPPINGS.split() and not value.is_mapping:
            value.note_refused("write it as a mapping, of `key: value` lines")
        if key in FOR_OTHER_BACKENDS.split():
            log.warning("%s", value.at(f"ignoring {key}, which is meant for other backends"))
        elif key in RETIRED:
            log.warning("%s", value.at(f"ignoring {key}; {RETIRED[key]} has replaced it"))
        elif key == "parameters.context_size":  # Many of the gallery's own entries have it.
            log.warning("%s", value.at(f"ignoring {key}, as LocalAI does; it needs no indent"))
        elif key not in KNOWN_KEYS:
            hint = _hint(key)
            message = value.at(f"ignoring {key!r}, which is not a key of LocalAI's{hint}")
            log.log(level_of(hint), "%s", message)


def leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _hint(key: str) -> str:
    misplaced = sorted(known for known in KNOWN_KEYS if leaf(known) == leaf(key).lower())
    if misplaced:
        return f"; did you mean {misplaced[0]!r}?"
    section = key.rpartition(".")[0]
    siblings = [leaf(known) for known in KNOWN_KEYS if known.rpartition(".")[0] == section]
    return did_you_mean(leaf(key), sorted([*siblings, *SECTIONS]))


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
    value.note_refused(f"put it in quotes, as '{key}:{text}'")
    return f"{key}:{text}"


def _read_engine_args(value: Value) -> str:
    return json.dumps({name: argument.json() for name, argument in value.mapping().items()})


def _reader_of(field: Any) -> Callable[[Value], Any]:
    if field.name == "Options":
        return _list_of(_read_option)
    if field.name == "EngineArgs":
        return _read_engine_args
    read = SCALAR_READERS[field.type]
    return _list_of(read) if field.is_repeated else read
