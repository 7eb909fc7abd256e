"""Takes one model through the steps of a load that need no weights, by calling the load's code."""

import contextlib
import enum
import importlib
import json
import logging
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...backends import SCRIPTED
from ...backends.shared.edited_checkpoint import stage_checkpoint
from ...backends.shared.versions import describe_mismatch
from ...common.config.checkpoint import read_object
from ...common.config.download import explain_offline, is_for_want_of_hub
from ...common.config.resolve import resolve_settings
from ...common.config.schema import ModelConfig, ModelSpec
from ...common.errors import EnginebayError, HubUnavailable, LoadError, NotServed
from ..localai.model_yaml import read_only_definition
from ..localai.models_dir import read_definitions
from ..localai.unserved import find_stock_backend, why_handed_over
from ..server.loading import read_config

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


class Verdict(enum.StrEnum):
    SERVED = "served"
    HANDED_OVER = "handed over"
    NOT_OURS = "not ours"
    WILL_FAIL = "will fail"
    UNCHECKED = "unchecked"
    """Nothing is known to be wrong, but a part of the check could not run."""


class Case(Struct, frozen=True):
    """A model to check."""

    path: str
    index: int | None = None
    """Its place in a file that LocalAI reads. None if the file is read as `serve` reads it."""
    backends_dir: str | None = None


class Diagnosis(Struct):
    verdict: Verdict = Verdict.SERVED
    reasons: list[str] = []
    warnings: list[str] = []
    facts: list[tuple[str, str]] = []

    def conclude(self, verdict: Verdict, reason: str) -> None:
        """A failure outranks every other verdict."""
        if verdict != self.verdict and self.verdict != Verdict.WILL_FAIL:
            self.verdict, self.reasons = verdict, []
        if verdict == self.verdict and reason not in self.reasons:
            self.reasons.append(reason)


class Examination:
    """`resolve` may wait for the hub, so it can run on a thread. `finish` imports the engine."""

    def __init__(self, case: Case, engine: str) -> None:
        self._case, self._engine = case, engine
        self._diagnosis = Diagnosis()
        self._config: ModelConfig | None = None

    def resolve(self) -> None:
        with self._step():
            spec, awaits_files = self._read_spec()
            try:
                if awaits_files:
                    raise HubUnavailable("LocalAI has yet to fetch its download_files")
                self._config = read_config(spec, self._engine, weights=False)
                self._check_weights(self._config, is_local=Path(spec.model_file).is_dir())
            except HubUnavailable as error:
                self._diagnosis.conclude(Verdict.UNCHECKED, f"{error}; only its YAML was checked")
                self._config = resolve_settings(spec, self._engine)

    def finish(self) -> Diagnosis:
        if (config := self._config) is None:
            return self._diagnosis
        has_files = bool(config.checkpoint.path)
        if has_files:
            self._diagnosis.facts += _describe(config)
            with self._step():
                self._diagnosis.facts += _check_text_side(config)
        if self._engine != SCRIPTED:
            with self._step():
                self._check_engine(config, has_files)
        if self._diagnosis.verdict == Verdict.SERVED:
            self._diagnosis.reasons.insert(0, f"on {self._engine}")
        return self._diagnosis

    def _read_spec(self) -> tuple[ModelSpec, bool]:
        """Also says whether LocalAI has still to download files that the YAML lists."""
        path, index = Path(self._case.path), self._case.index
        definition = read_only_definition(path) if index is None else read_definitions(path)[index]
        options = definition.read_options()
        definition.check_backend(self._engine)
        if definition.is_gallery_entry and index is not None:
            self._diagnosis.warnings.append("LocalAI runs a gallery's entry only once installed")
        if reason := why_handed_over(options, self._engine):
            raise NotServed(reason)
        return definition.read_spec(options), definition.awaits_files()

    def _check_engine(self, config: ModelConfig, has_files: bool) -> None:
        checks = _import_checks(self._engine)
        bare = replace(config, adapters=())  # Staging an adapter would read its weights.
        checks.check_arguments(bare)
        if not has_files:
            return
        for adapter in config.adapters:
            from ...backends.shared.lora import read_peft_config

            read_peft_config(adapter)
        with tempfile.TemporaryDirectory() as scratch_dir:
            checks.check_model(stage_checkpoint(replace(bare, scratch_dir=scratch_dir)))
        if self._engine == "transformers" and config.checkpoint.task == "generate":
            from ...backends.transformers.load.paths import expected_path

            self._diagnosis.facts.append(("path", expected_path(config)))

    def _check_weights(self, config: ModelConfig, is_local: bool) -> None:
        """A hub model's weights are fetched at the load; a folder's must be there already."""
        folder = Path(config.checkpoint.path)
        is_usual = config.settings.load_format in (None, "auto", "safetensors")
        if self._engine == SCRIPTED or not is_usual or not (lack := _missing_weights(folder)):
            return
        if is_local:
            raise LoadError(f"{folder} has no {lack}; download the model again")
        if cause := explain_offline():
            self._diagnosis.conclude(Verdict.UNCHECKED, f"it has to download weights, but {cause}")
        else:
            self._diagnosis.conclude(Verdict.SERVED, "the first load downloads its weights")

    def _hand_over(self, reason: str) -> None:
        folder = self._case.backends_dir
        try:
            if folder is None and self._case.index is not None:
                taker = "LocalAI's stock backend must take it, and --backends would check for one"
            else:
                stock = find_stock_backend(Path(folder) if folder else None, self._engine, reason)
                taker = f"the stock backend {stock.name} takes it"
            self._diagnosis.conclude(Verdict.HANDED_OVER, f"{reason}; {taker}")
        except LoadError as error:
            self._diagnosis.conclude(Verdict.WILL_FAIL, str(error))

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """Record the warnings of a step, and the error that ends it."""
        logger, collector = logging.getLogger("enginebay"), _Collector(self._diagnosis.warnings)
        logger.addHandler(collector)
        try:
            yield
        except NotServed as error:
            self._hand_over(error.reason)
        except Exception as error:  # Engines and tokenizers raise what they like, as at a load.
            if is_for_want_of_hub(error) and self._config is not None:
                reason = "it names a second hub repository, such as a draft, that is not downloaded"
                self._diagnosis.conclude(Verdict.UNCHECKED, reason)
            else:
                kind = "" if isinstance(error, EnginebayError) else f"{type(error).__name__}: "
                self._diagnosis.conclude(Verdict.WILL_FAIL, f"{kind}{error}")
        finally:
            logger.removeHandler(collector)


class _Collector(logging.Handler):
    """Takes the warnings of the thread that made it, since other threads check other models."""

    def __init__(self, warnings: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._warnings, self._thread = warnings, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread and record.getMessage() not in self._warnings:
            self._warnings.append(record.getMessage())


def _import_checks(engine: str) -> ModuleType:
    """This imports the engine, since only the installed release knows its arguments."""
    try:
        return importlib.import_module(f"...backends.{engine}.check", __package__)
    except ImportError as error:
        raise LoadError(describe_mismatch(engine, error)) from None


def _missing_weights(folder: Path) -> str | None:
    shards = read_object(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    names = {path.name for path in folder.iterdir() if path.is_file()}
    if not any(name.endswith(WEIGHT_SUFFIXES) for name in names):
        return "weights in safetensors or PyTorch format"
    is_sharded = names & set(shards) and "model.safetensors" not in names
    return min(set(shards) - names, default=None) if is_sharded else None


def _check_text_side(config: ModelConfig) -> list[tuple[str, str]]:
    from ...common.pipeline.codec import Codec

    codec = Codec.load(config)
    if config.checkpoint.task != "generate":
        return []
    source = "from the chat_template option" if config.options.chat_template else "the model's own"
    template = source if codec.template else "none: raw prompts only"
    if codec.frames_chats and not config.options.chat_template:
        template = "none: the messages' texts are joined"
    return [("chat template", template), *(("output", each) for each in codec.formats.reasons)]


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
