# pyright: reportMissingImports=false
"""Builds `ServerArgs`, checked against the installed release."""

import logging
import os
from typing import Any

import msgspec
from sglang.srt.server_args import REMOVED_FLAGS, RENAMED_KWARGS, ServerArgs
from sglang.srt.utils.network import get_free_port

from ...common.config.engine_args import select_engine_args
from ...common.config.options import convert
from ...common.config.schema import ModelConfig
from ...common.errors import LoadError
from ..shared.staged_lora import stage_loras
from ..shared.versions import describe_mismatch
from .lora import fill_fused_groups
from .settings import environment, translate

log = logging.getLogger(__name__)


def build_server_args(config: ModelConfig, **overrides: Any) -> ServerArgs:
    """Also sets the environment variables that go with them. Call it once for a model."""
    types = {field.name: field.type for field in msgspec.structs.fields(ServerArgs)}
    args = translate(config, _select(config, types)) | overrides
    if adapters := stage_loras(config, lambda each: fill_fused_groups(each, config.checkpoint)):
        args["enable_lora"] = True
        args["lora_paths"] = {name: adapter.path for name, adapter in adapters.items()}
        # Otherwise a module that the model lacks is skipped without a word.
        args.setdefault("lora_strict_loading", True)
    if args.get("language_only"):
        # Two models on one machine cannot share the default.
        args.setdefault("encoder_bootstrap_port", get_free_port())
    if missing := sorted(args.keys() - types.keys()):
        raise LoadError(describe_mismatch("sglang", f"ServerArgs has no {', '.join(missing)}"))
    for name, value in environment(args).items():
        os.environ.setdefault(name, value)
    return ServerArgs(**args)


def _select(config: ModelConfig, types: dict[str, Any]) -> dict[str, Any]:
    removed = {flag[2:].replace("-", "_"): advice for flag, advice in REMOVED_FLAGS.items()}
    public = [name for name in types if not name.startswith("_")]
    selected = {}
    for spelling, value in select_engine_args(config, [*public, *RENAMED_KWARGS, *removed]).items():
        key = RENAMED_KWARGS.get(spelling, spelling)
        if key in types:
            selected[key] = _convert(key, value, types[key])
        else:
            log.warning("ignoring %r, which SGLang has removed: %s", key, removed[key])
    return selected


def _convert(key: str, value: Any, kind: Any) -> Any:
    """`ServerArgs` checks no types, and a wrong one fails far from its cause."""
    if value is None or isinstance(value, dict | list):
        return value  # SGLang parses these itself, into more types than it declares.
    try:
        return convert(key, value, kind)
    except TypeError:  # A union that msgspec cannot tell apart.
        return value
