"""Translates LocalAI's `ModelOptions` into a `ModelSpec`."""

import logging
from pathlib import PurePath
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from ....common.config.options import read_engine_args
from ....common.config.schema import LoraAdapter, ModelSpec
from ....common.errors import LoadError
from ..backend_pb2 import ModelOptions
from . import llama_cpp
from .option_table import OPTION_TABLE, Ignored, Setting

log = logging.getLogger(__name__)


def read_model_options(options: ModelOptions) -> ModelSpec:
    options = llama_cpp.translate(options)
    _warn_of_ignored(options)
    fields: dict[str, Any] = {
        # A float32 0.8 arrives as 0.800000011920929.
        row.name: float(f"{value:.7g}") if isinstance(value, float) else value
        for field, value in options.ListFields()
        if isinstance(row := OPTION_TABLE[field.name], Setting)
    }
    per_prompt = {
        "image": options.LimitImagePerPrompt,
        "video": options.LimitVideoPerPrompt,
        "audio": options.LimitAudioPerPrompt,
    }
    if any(per_prompt.values()):
        fields["limit_mm_per_prompt"] = {kind: max(n, 1) for kind, n in per_prompt.items()}
    return ModelSpec(
        model=options.Model,
        model_file=options.ModelFile,
        models_dir=options.ModelPath,
        type=options.Type,
        context_size=options.ContextSize,
        adapters=_read_adapters(options),
        fields=fields,
        options=tuple(options.Options),
        engine_args=read_engine_args(options.EngineArgs, "EngineArgs"),
    )


def _warn_of_ignored(options: ModelOptions) -> None:
    given = {field.name for field, _ in options.ListFields()}
    for name, row in OPTION_TABLE.items():
        if isinstance(row, Ignored):
            is_set = not row.is_default(options) if row.is_default else name in given
            if is_set:
                log.warning(
                    "ignoring %s: %s", f"{row.key} ({name})" if row.key else name, row.reason
                )
    if options.LoraScale and not options.LoraAdapter:
        log.warning("ignoring lora_scale: it is lora_adapter's; lora_adapters take lora_scales")
    for number in sorted({field.field_number for field in UnknownFieldSet(options)}):
        log.warning(
            "ignoring field %d of ModelOptions, which is newer than this release of Enginebay",
            number,
        )


def _read_adapters(options: ModelOptions) -> tuple[LoraAdapter, ...]:
    paths = list(options.LoraAdapters)
    scales = list(options.LoraScales) or [1.0] * len(paths)
    if len(scales) != len(paths):
        raise LoadError(
            f"LoraScales has {len(scales)} values for {len(paths)} LoraAdapters; "
            "give one for each, or none"
        )
    if options.LoraAdapter:
        paths.insert(0, options.LoraAdapter)
        scales.insert(0, options.LoraScale or 1.0)
    pairs = zip(paths, scales, strict=True)
    return tuple(LoraAdapter(PurePath(path).name, path, scale) for path, scale in pairs)
