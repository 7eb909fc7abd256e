"""Turns a `ModelSpec` into a `ModelConfig`. It may download, so it runs off the event loop."""

import logging
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..errors import LoadError
from ..limits import Limits
from .checkpoint import check_type, is_encoder_decoder, read_checkpoint
from .engines import ENGINE_TABLE
from .hub import locate
from .media_limits import check_media_limits
from .options import parse_options, read_engine_args
from .portable import fit_to_engine
from .rope import apply_rope
from .schema import (
    Checkpoint,
    LoraAdapter,
    ModelConfig,
    ModelSpec,
    Options,
    Pooling,
    Rope,
    Settings,
)

log = logging.getLogger(__name__)

DEFAULTS_VARIABLE = "ENGINEBAY_ENGINE_ARGS"
LOCALAI_DEFAULT_CONTEXT = 4096
UNREAD = Checkpoint(
    path="", hf_config={}, task="generate", window=None, eos_token_ids=(), pooling=Pooling()
)


def resolve(spec: ModelSpec, engine: str, *, weights: bool = True) -> ModelConfig:
    """Locate and read the checkpoint. With `weights` off, only its small files are downloaded."""
    config, rope = _read_settings(spec, engine, weights)
    options = config.options
    folder = locate(
        _source(spec), within=spec.models_dir, revision=options.revision, weights=weights
    )
    checkpoint = apply_rope(read_checkpoint(folder, spec.type, options.task), rope, engine)
    _check_encoder_decoder(checkpoint, spec.model or spec.model_file, engine)
    if options.pooling not in (None, "none"):
        checkpoint = replace(checkpoint, pooling=replace(checkpoint.pooling, mode=options.pooling))
    if options.tokenizer:
        folder = locate(options.tokenizer, within=spec.models_dir, weights=False)
    return replace(
        config,
        checkpoint=checkpoint,
        tokenizer_path=str(folder),
        settings=_with_context(config.settings, spec.context_size, checkpoint),
        sampling_defaults=_merge_sampling_defaults(checkpoint, spec, options),
        adapters=_locate_adapters(spec, weights),
    )


def resolve_settings(spec: ModelSpec, engine: str) -> ModelConfig:
    """What can be known of a model whose files are out of reach. Its checkpoint has no path."""
    return _read_settings(spec, engine, weights=False)[0]


def _read_settings(spec: ModelSpec, engine: str, weights: bool) -> tuple[ModelConfig, Rope]:
    if not (spec.model or spec.model_file):
        raise LoadError("no model was named; set parameters.model to a folder or a hub id")
    check_type(spec.type)
    defaults = read_engine_args(os.environ.get(DEFAULTS_VARIABLE, ""), DEFAULTS_VARIABLE)
    parsed = parse_options(spec, defaults, Limits.from_environment())
    options = _with_template_text(parsed.options, spec.models_dir)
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
        options=options,
        limits=parsed.limits,
        engine_args=parsed.engine_args,
        optional_args=parsed.optional_args,
    )
    return config, parsed.rope


def _check_encoder_decoder(checkpoint: Checkpoint, name: str, engine: str) -> None:
    if is_encoder_decoder(checkpoint) and engine in ENGINE_TABLE and engine != "transformers":
        raise LoadError(
            f"{name} is an encoder-decoder model, which generates only on the embedded engine, "
            f"not on {engine}; use --engine transformers, or that engine's backend in LocalAI"
        )


def _merge_sampling_defaults(
    checkpoint: Checkpoint, spec: ModelSpec, options: Options
) -> dict[str, Any]:
    """The option `max_new_tokens` was set for this server, so it outranks the checkpoint's."""
    if not options.sampling_defaults:
        return {}
    inherited = dict(checkpoint.sampling_defaults)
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


def _with_context(settings: Settings, context_size: int, checkpoint: Checkpoint) -> Settings:
    """Apply LocalAI's `context_size`, except the default that LocalAI sends when it is unset."""
    if settings.max_model_len or context_size <= 0 or context_size == LOCALAI_DEFAULT_CONTEXT:
        return settings
    # An encoder-decoder's engine applies its own limits: T5 can go beyond the window it declares.
    window = context_size if is_encoder_decoder(checkpoint) else checkpoint.window or context_size
    if context_size > window and checkpoint.task == "generate":
        log.warning("context_size is cut from %d to the model's window, %d", context_size, window)
    return replace(settings, max_model_len=min(context_size, window))


def _with_template_text(options: Options, models_dir: str) -> Options:
    template = options.chat_template
    if template is None or "{{" in template or "{%" in template:
        return options
    try:
        text = Path(models_dir, template).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise LoadError(
            f"chat_template is neither a Jinja template nor a readable file: {error}"
        ) from None
    return replace(options, chat_template=text)


def _locate_adapters(spec: ModelSpec, weights: bool) -> tuple[LoraAdapter, ...]:
    names = [adapter.name for adapter in spec.adapters]
    if len(set(names)) < len(names):
        raise LoadError(f"two LoRA adapters share a name, among {names}; rename one folder")
    return tuple(
        replace(adapter, path=str(locate(adapter.path, within=spec.models_dir, weights=weights)))
        for adapter in spec.adapters
    )
