"""Turns a `ModelSpec` into a `ModelConfig`. It may download, so it runs off the event loop."""

import logging
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..errors import LoadError, NotServed
from ..gguf.header import is_gguf
from ..limits import Limits
from . import untrusted
from .checkpoint import check_type, is_encoder_decoder, read_checkpoint
from .engines import ENGINE_TABLE
from .generation_config import read_rules, read_sampling_defaults
from .gguf_checkpoint import add_projector, read_gguf_checkpoint
from .hub import locate, locate_model
from .json_files import read_object
from .media_limits import check_media_limits
from .options import parse_options, read_engine_args
from .portable import fit_to_engine
from .rope import apply_rope, fit_window
from .schema import (
    Checkpoint,
    GenerationRules,
    LoraAdapter,
    ModelConfig,
    ModelSpec,
    Options,
    Pooling,
    Rope,
    Settings,
    Task,
)
from .sliding_window import drop_stray_window
from .weight_files import ADAPTER_CONFIG

log = logging.getLogger(__name__)

DEFAULTS_VARIABLE = "ENGINEBAY_ENGINE_ARGS"
LOCALAI_DEFAULT_CONTEXT = 4096
OWN_ADAPTER = "checkpoint"
UNREAD = Checkpoint(
    path="", hf_config={}, task="generate", window=None, eos_token_ids=(), pooling=Pooling()
)


def resolve(spec: ModelSpec, engine: str, *, weights: bool = True) -> ModelConfig:
    """Locate and read the checkpoint. With `weights` off, only its small files are downloaded."""
    config, rope = _read_settings(spec, engine, weights)
    options = config.options
    path = locate_model(
        _source(spec), within=spec.models_dir, revision=options.revision, weights=weights
    )
    adapters = _locate_adapters(spec, path, weights)
    base = _locate_base(path, spec.models_dir, weights)
    checkpoint = apply_rope(_read_model(base, spec.type, options.task, engine), rope, engine)
    checkpoint = drop_stray_window(checkpoint, config.settings)
    checkpoint = fit_window(checkpoint, _asked_length(config.settings, spec.context_size), engine)
    _check_encoder_decoder(checkpoint, spec.model or spec.model_file, engine)
    checkpoint = replace(checkpoint, pooling=_overrule_pooling(checkpoint.pooling, config))
    if options.mmproj:
        checkpoint = add_projector(checkpoint, options.mmproj, spec.models_dir)
    if options.tokenizer:
        path = locate(options.tokenizer, within=spec.models_dir, weights=False)
    elif not any(path.glob("token*")):
        path = base
    has_rules = checkpoint.task == "generate" and options.sampling_defaults
    config = replace(
        config,
        checkpoint=checkpoint,
        tokenizer_path=str(path),
        settings=_with_context(config.settings, spec.context_size, checkpoint),
        sampling_defaults=_merge_sampling_defaults(checkpoint, spec, options),
        generation_rules=read_rules(checkpoint, engine) if has_rules else GenerationRules(),
        adapters=adapters,
    )
    if not spec.may_run_code:
        untrusted.check_files(config)
    return config


def resolve_settings(spec: ModelSpec, engine: str) -> ModelConfig:
    """What can be known of a model whose files are out of reach. Its checkpoint has no path."""
    return _read_settings(spec, engine, weights=False)[0]


def _read_settings(spec: ModelSpec, engine: str, weights: bool) -> tuple[ModelConfig, Rope]:
    if not (spec.model or spec.model_file):
        raise LoadError(
            "no model was named; set parameters.model to a folder, a GGUF file or a hub id"
        )
    check_type(spec.type)
    defaults = read_engine_args(os.environ.get(DEFAULTS_VARIABLE, ""), DEFAULTS_VARIABLE)
    parsed = parse_options(spec, defaults, Limits.from_environment())
    settings = parsed.settings
    if limits := settings.limit_mm_per_prompt:
        settings = replace(settings, limit_mm_per_prompt=check_media_limits(limits, engine))
    config = ModelConfig(
        engine=engine,
        identity=spec.model,
        name=spec.name or spec.model or spec.model_file,
        checkpoint=UNREAD,
        tokenizer_path="",
        settings=fit_to_engine(settings, engine, spec.models_dir, weights=weights),
        options=parsed.options,
        limits=parsed.limits,
        engine_args=parsed.engine_args,
        optional_args=parsed.optional_args,
    )
    if not spec.may_run_code:
        untrusted.check_settings(config, defaults)
    options = _with_template_text(config.options, spec.models_dir)
    return replace(config, options=options), parsed.rope


def _read_model(path: Path, model_type: str, task: Task | None, engine: str) -> Checkpoint:
    if path.is_dir():
        return read_checkpoint(path, model_type, task)
    if engine in ENGINE_TABLE and engine != "transformers":
        raise NotServed(
            f"GGUF files run only on the embedded engine (transformers), not on {engine}"
        )
    return read_gguf_checkpoint(path, task)


def _check_encoder_decoder(checkpoint: Checkpoint, name: str, engine: str) -> None:
    if is_encoder_decoder(checkpoint) and engine in ENGINE_TABLE and engine != "transformers":
        raise LoadError(
            f"{name} is an encoder-decoder model, which generates only on the embedded engine, "
            f"not on {engine}; use --engine transformers, or that engine's backend in LocalAI"
        )


def _overrule_pooling(pooling: Pooling, config: ModelConfig) -> Pooling:
    """Only `max_model_len` lengthens the input. `context_size` never did on LocalAI's backend."""
    if config.options.pooling not in (None, "none"):
        pooling = replace(pooling, mode=config.options.pooling)
    if config.options.normalize is not None:
        pooling = replace(pooling, normalize=config.options.normalize)
    return replace(pooling, max_length=config.settings.max_model_len or pooling.max_length)


def _merge_sampling_defaults(
    checkpoint: Checkpoint, spec: ModelSpec, options: Options
) -> dict[str, Any]:
    """The option `max_new_tokens` was set for this server, so it outranks the checkpoint's."""
    if not options.sampling_defaults:
        return {}
    inherited = read_sampling_defaults(checkpoint.generation_config)
    if options.max_new_tokens:
        inherited.pop("max_tokens", None)
    return inherited | spec.sampling_defaults


def _source(spec: ModelSpec) -> str:
    # LocalAI fills in ModelFile whether or not it exists, and with no Model it is ModelPath.
    if spec.model_file and (os.path.exists(spec.model_file) or not spec.model):
        return spec.model_file
    is_bare = "/" not in spec.model and not Path(spec.models_dir, spec.model).exists()
    if spec.type == "SentenceTransformer" and is_bare:
        return f"sentence-transformers/{spec.model}"
    return spec.model


def _asked_length(settings: Settings, context_size: int) -> int | None:
    """LocalAI sends a default `context_size` when it is unset, and that asks for nothing."""
    is_set = context_size > 0 and context_size != LOCALAI_DEFAULT_CONTEXT
    return settings.max_model_len or (context_size if is_set else None)


def _with_context(settings: Settings, context_size: int, checkpoint: Checkpoint) -> Settings:
    """Apply LocalAI's `context_size`."""
    if settings.max_model_len or not _asked_length(settings, context_size):
        return settings
    # An encoder-decoder's engine applies its own limits: T5 can go beyond the window it declares.
    window = context_size if is_encoder_decoder(checkpoint) else checkpoint.window or context_size
    if context_size > window and checkpoint.task == "generate":
        log.warning("context_size is cut from %d to the model's window, %d", context_size, window)
    return replace(settings, max_model_len=min(context_size, window))


def _with_template_text(options: Options, models_dir: str) -> Options:
    if options.template_file is None:
        return options
    try:
        text = Path(models_dir, options.template_file).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise LoadError(
            f"chat_template is neither a Jinja template nor a readable file: {error}"
        ) from None
    return replace(options, chat_template=text)


def _locate_adapters(spec: ModelSpec, folder: Path, weights: bool) -> tuple[LoraAdapter, ...]:
    """Those that the settings name, and then one that lies in the model's own folder."""
    if any(is_gguf(Path(spec.models_dir, adapter.path)) for adapter in spec.adapters):
        raise NotServed("Enginebay does not serve GGUF LoRA adapters")
    adapters = [
        replace(adapter, path=str(locate(adapter.path, within=spec.models_dir, weights=weights)))
        for adapter in spec.adapters
    ]
    is_named = any(folder.samefile(adapter.path) for adapter in adapters)
    if (folder / ADAPTER_CONFIG).is_file() and not is_named:
        adapters.append(LoraAdapter(OWN_ADAPTER, str(folder)))
    names = [adapter.name for adapter in adapters]
    if len(set(names)) < len(names):
        raise LoadError(f"two LoRA adapters share a name, among {names}; rename one folder")
    return tuple(adapters)


def _locate_base(folder: Path, models_dir: str, weights: bool) -> Path:
    """The folder itself, unless it holds only an adapter, as a trainer leaves it."""
    peft = read_object(folder / ADAPTER_CONFIG)
    if not peft or (folder / "config.json").is_file():
        return folder
    name = str(peft.get("base_model_name_or_path") or "")
    fix = "correct base_model_name_or_path in its adapter_config.json"
    if not name:
        raise LoadError(f"{folder} holds an adapter that names no base model; {fix}")
    try:
        return locate(name, within=models_dir, revision=peft.get("revision"), weights=weights)
    except LoadError as error:
        error.args = (f"{folder} holds an adapter whose base is out of reach: {error}; or {fix}",)
        raise
