"""Words what a model's settings resolve to."""

import json
from typing import Any

import msgspec
from msgspec.structs import replace

from ...common.config.schema import ModelConfig
from ...common.pipeline.codec import Codec
from .report import Rows


def describe_config(config: ModelConfig) -> Rows:
    checkpoint = config.checkpoint
    architecture = (checkpoint.hf_config.get("architectures") or ["unnamed"])[0]
    facts = [
        ("name", config.name),
        ("checkpoint", checkpoint.path),
        ("architecture", f"{architecture}, with a window of {checkpoint.window or 'unknown size'}"),
        ("task", checkpoint.task),
    ]
    if checkpoint.task == "embed":
        mode = "none" if config.options.pooling == "none" else checkpoint.pooling.mode
        facts.append(("pooling", mode + (", normalised" if checkpoint.pooling.normalize else "")))
    facts += [("adapter", f"{a.name} at scale {a.scale:g}, in {a.path}") for a in config.adapters]
    options = replace(config.options, chat_template=None)
    return [
        *facts,
        ("settings", _list(_changed(config.settings))),
        ("options", _list(_changed(options) | _changed(config.limits))),
        ("engine arguments", _list(config.engine_args)),
    ]


def describe_codec(config: ModelConfig, codec: Codec) -> Rows:
    if config.checkpoint.task != "generate":
        return []
    source = "from the chat_template option" if config.options.chat_template else "the model's own"
    template = source if codec.template else "none: raw prompts only"
    if codec.frames_chats and not config.options.chat_template:
        template = "none: the messages' texts are joined"
    return [("chat template", template), *(("output", each) for each in codec.formats.reasons)]


def _changed(struct: msgspec.Struct) -> dict[str, Any]:
    values, defaults = msgspec.structs.asdict(struct), msgspec.structs.asdict(type(struct)())
    return {name: value for name, value in values.items() if value != defaults[name]}


def _list(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(values[key])}" for key in sorted(values)) or "defaults"
