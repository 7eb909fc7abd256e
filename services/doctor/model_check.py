"""Takes one model through the steps of a load that need no weights, by calling the load's code."""

import contextlib
import importlib
import logging
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from msgspec.structs import replace

from ...backends import SCRIPTED
from ...backends.shared.edited_checkpoint import stage_checkpoint
from ...backends.shared.lora import check_adapters
from ...backends.shared.versions import describe_mismatch
from ...common.config.download import explain_offline, is_for_want_of_hub
from ...common.config.resolve import resolve_settings
from ...common.config.schema import ModelConfig, ModelSpec
from ...common.config.weight_files import missing_weights
from ...common.errors import EnginebayError, HubUnavailable, LoadError, NotServed
from ...common.pipeline.codec import Codec
from ..hosting.loading import read_config
from ..localai.backend_pb2 import ModelOptions
from ..localai.config.advice import advise
from ..localai.config.llama_cpp import names_gguf
from ..localai.config.model_yaml import read_definitions
from ..localai.handover.reasons import check_served, find_stock_backend, stock_name
from .facts import describe_codec, describe_config
from .remote_headers import fetch_headers
from .report import Case, Report, Verdict


class ModelCheck:
    """`resolve` may wait for the hub, so it can run on a thread. `finish` imports the engine."""

    def __init__(self, case: Case, engine: str) -> None:
        self._engine = engine
        self._backends_dir = Path(case.backends_dir) if case.backends_dir else None
        self._definition = read_definitions(Path(case.path))[case.index]
        # Otherwise the file is only for `serve --config`.
        self._is_for_localai = bool(self._backends_dir or self._definition.text("backend"))
        self._report = Report()
        self._options = ModelOptions()
        self._config: ModelConfig | None = None

    def resolve(self, scratch_dir: Path) -> None:
        with self._step():
            spec = self._read_spec()
            try:
                spec = self._stand_in_for_downloads(spec, scratch_dir)
                self._config = read_config(spec, self._engine, weights=False)
                self._check_weights(self._config, is_local=Path(spec.model_file).is_dir())
            except HubUnavailable as error:
                self._report.conclude(Verdict.UNCHECKED, f"{error}; only its YAML was checked")
                if names_gguf(self._options):
                    self._report.reasons.append(
                        "its header will decide if it is served or handed over"
                    )
                self._config = resolve_settings(spec, self._engine)
        self._weigh_faults()

    def finish(self) -> Report:
        if (config := self._config) is None:
            return self._report
        has_files = bool(config.checkpoint.path)
        if has_files:
            self._report.facts += describe_config(config)
            with self._step():
                codec = Codec.load(config)
                self._report.facts += describe_codec(config, codec)
                if self._is_for_localai:
                    advise(self._definition, config, codec)
        if self._engine != SCRIPTED:
            with self._step():
                self._check_engine(config, has_files)
        if self._report.verdict == Verdict.SERVED:
            self._report.reasons.insert(0, f"on {self._engine}")
        return self._report

    def _read_spec(self) -> ModelSpec:
        definition = self._definition
        self._options = options = definition.read_options()
        definition.check_backend(self._engine)
        if definition.gallery_entry:
            self._report.warnings.append("LocalAI runs a gallery's entry only once installed")
        if self._backends_dir and (options.Model.startswith("/") or ".." in options.Model):
            definition.values["parameters.model"].note_refused("give a path in the models folder")
        check_served(options, self._engine, self._backends_dir, [definition])
        return definition.read_spec(options)

    def _stand_in_for_downloads(self, spec: ModelSpec, scratch_dir: Path) -> ModelSpec:
        if not (missing := self._definition.missing_downloads()):
            return spec
        if not names_gguf(self._options):
            raise HubUnavailable("LocalAI has yet to fetch its download_files")
        folder = Path(tempfile.mkdtemp(dir=scratch_dir))
        if spec.model_file in missing:
            spec = replace(spec, model_file=fetch_headers(missing, spec.model_file, folder))
        if (mmproj := self._options.MMProj) in missing:
            fields = spec.fields | {"mmproj": fetch_headers(missing, mmproj, folder)}
            spec = replace(spec, fields=fields)
        self._report.reasons.append("LocalAI has yet to download it")
        return spec

    def _weigh_faults(self) -> None:
        """LocalAI and `serve` each refuse a kind of fault that the other reads past."""
        faults, report = self._definition.root.faults, self._report
        for message in sorted(faults.refused if self._is_for_localai else faults.misread):
            report.conclude(Verdict.WILL_FAIL, message)
        if self._is_for_localai:
            report.problems += sorted(faults.misread)
        else:
            report.warnings += sorted(faults.refused)

    def _check_engine(self, config: ModelConfig, has_files: bool) -> None:
        checks = _import_checks(self._engine)
        bare = replace(config, adapters=())  # Staging an adapter would read its weights.
        checks.check_arguments(bare)
        if not has_files:
            return
        check_adapters(config)
        with tempfile.TemporaryDirectory() as scratch_dir:
            checks.check_model(stage_checkpoint(replace(bare, scratch_dir=scratch_dir)))
        if self._engine == "transformers" and config.checkpoint.task != "encode_images":
            from ...backends.transformers.runtimes import expected_path

            self._report.facts.append(("path", expected_path(config)))

    def _check_weights(self, config: ModelConfig, is_local: bool) -> None:
        """A hub model's weights are fetched at the load; a folder's must be there already."""
        folder = Path(config.checkpoint.path)
        is_usual = config.settings.load_format in (None, "auto", "safetensors")
        if self._engine == SCRIPTED or config.checkpoint.is_gguf or not is_usual:
            return
        if not (lack := missing_weights(folder)):
            return
        if is_local:
            raise LoadError(f"{folder} has no {lack}; download the model again")
        if cause := explain_offline():
            self._report.conclude(Verdict.UNCHECKED, f"it has to download weights, but {cause}")
        else:
            self._report.conclude(Verdict.SERVED, "the first load downloads its weights")

    def _hand_over(self, error: NotServed) -> None:
        if not self._is_for_localai:
            self._report.conclude(Verdict.WILL_FAIL, str(error))
            return
        taker = "LocalAI's stock backend must take it, and --backends would check for one"
        try:
            if self._backends_dir:
                name = stock_name(self._options, self._engine)
                stock = find_stock_backend(self._backends_dir, name, error.reason)
                taker = f"the stock backend {stock.name} takes it"
            self._report.conclude(Verdict.HANDED_OVER, f"{error.reason}; {taker}")
        except LoadError as failure:
            self._report.conclude(Verdict.WILL_FAIL, str(failure))

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """Record what a step logs, and the error that ends it."""
        logger, collector = logging.getLogger("enginebay"), _Collector(self._report)
        logger.addHandler(collector)
        try:
            yield
        except NotServed as error:
            self._hand_over(error)
        except Exception as error:  # Engines and tokenizers raise what they like, as at a load.
            if is_for_want_of_hub(error) and self._config is not None:
                reason = "it names a second hub repository, such as a draft, that is not downloaded"
                self._report.conclude(Verdict.UNCHECKED, reason)
            else:
                kind = "" if isinstance(error, EnginebayError) else f"{type(error).__name__}: "
                self._report.conclude(Verdict.WILL_FAIL, f"{kind}{error}")
        finally:
            logger.removeHandler(collector)


class _Collector(logging.Handler):
    """Takes the records of the thread that made it, since other threads check other models."""

    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self._report, self._thread = report, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        found = self._report.problems if record.levelno >= logging.ERROR else self._report.warnings
        if record.thread == self._thread and record.getMessage() not in found:
            found.append(record.getMessage())


def _import_checks(engine: str) -> ModuleType:
    """This imports the engine, since only the installed release knows its arguments."""
    try:
        return importlib.import_module(f"...backends.{engine}.check", __package__)
    except ImportError as error:
        raise LoadError(describe_mismatch(engine, error)) from None
