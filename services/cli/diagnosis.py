"""Takes a model's YAML through every step of a load that needs no weights."""

import contextlib
import importlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ...backends import SCRIPTED
from ...backends.shared.versions import describe_mismatch
from ...common.config.engines import ENGINE_TABLE
from ...common.config.schema import ModelConfig
from ...common.errors import EnginebayError, LoadError

# A load only warns of a misspelt key, but nobody means to have one.
SIGN_OF_MISSPELLING = "did you mean"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(slots=True)
class Diagnosis:
    facts: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class _Collector(logging.Handler):
    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(logging.WARNING)
        self._diagnosis = diagnosis

    def emit(self, record: logging.LogRecord) -> None:
        message, diagnosis = record.getMessage(), self._diagnosis
        messages = diagnosis.problems if SIGN_OF_MISSPELLING in message else diagnosis.warnings
        if message not in messages:
            messages.append(message)


def diagnose_model(path: Path, engine: str, diagnosis: Diagnosis) -> None:
    from ..localai.model_yaml import read_model_yaml
    from ..server.loading import read_config

    with _step(diagnosis):
        spec = read_model_yaml(path, engine)
        config = read_config(spec, engine, weights=False)
        diagnosis.facts += _describe(config)
        with _step(diagnosis):
            _check_text_side(config, diagnosis)
        with _step(diagnosis):
            _check_weights(config, is_local=Path(spec.model_file).is_dir())
        with _step(diagnosis):
            _check_engine_args(config)
            if engine == "transformers" and config.checkpoint.task == "generate":
                from ...backends.transformers.load.paths import expected_path

                diagnosis.facts.append(("path", expected_path(config)))


@contextlib.contextmanager
def _step(diagnosis: Diagnosis) -> Iterator[None]:
    """Record the warnings of a step, and the error that ends it."""
    logger, collector = logging.getLogger("enginebay"), _Collector(diagnosis)
    logger.addHandler(collector)
    try:
        yield
    except EnginebayError as error:
        diagnosis.problems.append(str(error))
    except Exception as error:  # Engines and tokenizers raise what they like, as at a real load.
        diagnosis.problems.append(f"{type(error).__name__}: {error}")
    finally:
        logger.removeHandler(collector)


def _describe(config: ModelConfig) -> list[tuple[str, str]]:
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


def _changed(struct: msgspec.Struct) -> dict[str, Any]:
    values, defaults = msgspec.structs.asdict(struct), msgspec.structs.asdict(type(struct)())
    return {name: value for name, value in values.items() if value != defaults[name]}


def _list(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(values[key])}" for key in sorted(values)) or "defaults"


def _check_text_side(config: ModelConfig, diagnosis: Diagnosis) -> None:
    from ...common.pipeline.codec import Codec

    codec = Codec.load(config)
    if config.checkpoint.task != "generate":
        return
    source = "from the chat_template option" if config.options.chat_template else "the model's own"
    diagnosis.facts.append(
        ("chat template", source if codec.template else "none: raw prompts only")
    )
    diagnosis.facts += [("output", reason) for reason in codec.formats.reasons]


def _check_weights(config: ModelConfig, is_local: bool) -> None:
    """A hub model's weights are fetched at the load; a folder's must be there already."""
    if not is_local or config.engine == SCRIPTED or config.settings.load_format:
        return
    folder = Path(config.checkpoint.path)
    if not any(path.suffix in WEIGHT_SUFFIXES and path.is_file() for path in folder.iterdir()):
        raise LoadError(f"{folder} has no weights in safetensors or PyTorch format")


def _check_engine_args(config: ModelConfig) -> None:
    """This imports the engine, since only the installed release knows its arguments."""
    if config.engine == SCRIPTED:
        return
    module, function = ENGINE_TABLE[config.engine].argument_reader.split(":")
    try:
        reader = importlib.import_module(f"...backends.{config.engine}.{module}", __package__)
    except ImportError as error:
        raise LoadError(describe_mismatch(config.engine, error)) from None
    getattr(reader, function)(replace(config, adapters=()))
