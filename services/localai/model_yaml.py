"""Reads LocalAI's model YAML into a `ModelSpec`, through the `ModelOptions` that it would send."""

import json
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from msgspec.structs import replace

from ...backends import SCRIPTED
from ...common.config.engine_args import did_you_mean
from ...common.config.schema import ModelSpec
from ...common.engine import Sampling
from ...common.errors import LoadError
from .backend_names import FORCED_TYPES, engine_of
from .backend_pb2 import ModelOptions
from .model_options import read_model_options
from .option_table import OPTION_TABLE
from .yaml_file import Value, read_nested_yaml, read_yaml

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


def _reader_of(field: Any) -> Callable[[Value], Any]:
    if field.name == "Options":
        return _list_of(_read_option)
    if field.name == "EngineArgs":
        return _read_engine_args
    read = SCALAR_READERS[field.type]
    return _list_of(read) if field.is_repeated else read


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
HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/?")
# What LocalAI sends where the file is silent, if a zero in its place would mean something.
LOCALAI_DEFAULTS = {"NBatch": 512, "NGPULayers": 99999999, "MMap": True, "FlashAttention": "auto"}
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


def read_model_yaml(path: Path, engine: str) -> ModelSpec:
    """Relative paths in the file start from its folder, which stands for the models folder."""
    definition = read_only_definition(path)
    options = definition.read_options()
    definition.check_backend(engine)
    return definition.read_spec(options)


def read_only_definition(path: Path) -> "Definition":
    if not (definitions := list_definitions(read_yaml(path))):
        raise LoadError(f"{path} is empty; it needs at least `parameters: {{model: ID_OR_DIR}}`")
    first, *others = definitions
    if others:
        others[0].root.fail("a second model starts here; one process serves one, so give it a file")
    return first


def list_definitions(documents: list[Value]) -> list["Definition"]:
    """A file holds one model, a list of them, or a gallery's entry with the model's YAML inside."""
    if not documents:
        return []
    root, *unread = documents
    if root.is_mapping and (inner := root.mapping().get("config_file")):
        return [Definition(next(iter(read_nested_yaml(inner)), root), is_gallery_entry=True)]
    items = [item for item in root.items() if not item.is_null] if root.is_list else []
    return [Definition(item, unread=next(iter(unread), None)) for item in items or [root]]


@dataclass(frozen=True, slots=True)
class Definition:
    """One model's YAML. A value is checked only when it is read, and raises a `LoadError` then."""

    root: Value
    is_gallery_entry: bool = False
    unread: Value | None = None
    """The file's second document, if it has one. LocalAI reads only the first."""

    def text(self, key: str) -> str:
        value = self.root.mapping().get(key)
        return value.text() if value else ""

    def names_model(self) -> bool:
        return bool(_lookup(self.root, "parameters", "model")) or "artifacts" in self.root.mapping()

    def awaits_files(self) -> bool:
        """Whether any of `download_files`, which LocalAI fetches when it starts, is missing."""
        listed = self.root.mapping().get("download_files")
        files = [item.mapping() for item in listed.items()] if listed and listed.is_list else []
        names = [file["filename"].text() for file in files if "filename" in file]
        return not all((self.root.path.parent / name).exists() for name in names)

    def read_options(self) -> ModelOptions:
        """What LocalAI sends in LoadModel. Keys that reach no backend warn."""
        if self.unread:
            self.unread.fail_unlike_go("a second document starts here; keep one model in each file")
        values = _flatten(self.root)
        fields = LOCALAI_DEFAULTS | {
            field.name: _reader_of(field)(values[key])
            for key, field in FIELDS.items()
            if key in values
        }
        if not self.names_model():
            stray = next((v for key, v in values.items() if _leaf(key) == "model"), self.root)
            stray.fail("no model is named; it goes under `parameters:`, indented, as `model: ID`")
        _warn_of_unused(self.root, values)
        options = ModelOptions(**fields, ModelPath=str(self.root.path.absolute().parent))
        options.Type = FORCED_TYPES.get(self.text("backend").lower(), options.Type)
        if self.root.is_for_localai and (options.Model.startswith("/") or ".." in options.Model):
            values["parameters.model"].warn_of_go("give a path inside the models folder")
        _place_files(options, values)
        return options

    def read_spec(self, options: ModelOptions) -> ModelSpec:
        spec = read_model_options(options)
        sampling = _read_sampling(_flatten(self.root))
        return replace(spec, name=self.text("name"), sampling_defaults=sampling)

    def check_backend(self, engine: str) -> None:
        name = self.text("backend")
        named = engine_of(name)
        if named == engine or engine == SCRIPTED or not name:
            return
        advice = f"pass --engine {named} to follow the file" if named else "no engine has that name"
        self.root.mapping()["backend"].warn(
            f"backend is {name!r}, but this runs on {engine}; {advice}"
        )


def _place_files(options: ModelOptions, values: dict[str, Value]) -> None:
    """Set the paths as LocalAI does. It keeps a hub model that it fetched as an artifact."""
    if found := HUB_PAGE.fullmatch(options.Model):
        options.Model = found[1]
    model_file = options.Model
    for artifact in values["artifacts"].items()[:1] if "artifacts" in values else ():
        if repo := _lookup(artifact, "source", "repo"):
            options.Model = model_file = options.Model or repo
        if key := _lookup(artifact, "resolved", "cache_key"):
            model_file = f".artifacts/huggingface/{key}/snapshot"
    options.ModelFile = os.path.join(options.ModelPath, model_file)
    if options.DraftModel:
        options.DraftModel = os.path.join(options.ModelPath, options.DraftModel)


def _lookup(value: Value, section: str, key: str) -> str:
    inner = value.mapping().get(section)
    found = inner.mapping().get(key) if inner and inner.is_mapping else None
    return found.text() if found else ""


def _read_sampling(values: dict[str, Value]) -> dict[str, float | None]:
    sampling: dict[str, float | None] = {}
    for key, (name, read) in SAMPLING.items():
        if key in values:
            number = read(values[key])
            is_off = number < 0 if name == "seed" else number <= 0 and name in OFF_AT_ZERO
            sampling[name] = getattr(Sampling(), name) if is_off else number
    return sampling


def _flatten(root: Value) -> dict[str, Value]:
    """The values that are set, by dotted key."""
    values = {}
    for name, value in root.mapping().items():
        if "." in name:
            section = name.partition(".")[0]
            value.fail_unlike_go(f"YAML has no dotted keys; nest {name} under {section}:")
            continue
        is_section = name in SECTIONS and not value.is_null
        values |= {
            entry.key: entry for entry in (value.mapping().values() if is_section else [value])
        }
    return {key: value for key, value in values.items() if not value.is_null}


def _warn_of_unused(root: Value, values: dict[str, Value]) -> None:
    path = root.path
    for key, value in values.items():
        if key in LISTS.split() and not value.is_list:
            value.warn_of_go("write it as a list, such as [a, b]")
        if key in MAPPINGS.split() and not value.is_mapping:
            value.warn_of_go("write it as a mapping, of `key: value` lines")
        if key not in KNOWN_KEYS:
            value.warn(f"ignoring {key!r}, which is not a key of LocalAI's{_hint(key)}")
    if keys := [key for key in values if key in FOR_OTHER_BACKENDS.split()]:
        log.warning("%s: ignoring what is meant for other backends: %s", path, ", ".join(keys))
    keys = [key for key in values if key in FOR_FRONTEND.split()]
    if keys and not root.is_for_localai:
        log.warning(
            "%s: LocalAI itself applies %s; a client that bypasses it must send its own",
            path,
            ", ".join(keys),
        )


def _hint(key: str) -> str:
    if key in RETIRED:
        return f" any more; {RETIRED[key]} has replaced it"
    misplaced = sorted(known for known in KNOWN_KEYS if _leaf(known) == _leaf(key).lower())
    if misplaced:
        return f"; did you mean {misplaced[0]!r}?"
    section = key.rpartition(".")[0]
    siblings = [_leaf(known) for known in KNOWN_KEYS if known.rpartition(".")[0] == section]
    return did_you_mean(_leaf(key), sorted([*siblings, *SECTIONS]))


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]
