"""`enginebay doctor`."""

import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import psutil
import typer
from rich.console import Console
from rich.text import Text

from ...backends import ENGINES, SCRIPTED
from ...backends.shared.gpu import AMD_DEVICE, explain_unusable_gpu, find_nvidia_gpus
from ...backends.shared.versions import pinned_version
from ...common.errors import LoadError
from ..localai.backend_names import engine_of
from ..localai.backends_dir import BackendsDir
from ..localai.model_yaml import read_only_definition
from ..localai.models_dir import Listing, list_models, read_models_dir
from .arguments import current_engine, fail
from .diagnose import diagnose_in
from .diagnosis import Case, Diagnosis, Examination, Verdict
from .installs import Install, find_installs, find_root, how_to_install
from .survey import find_sibling, not_installed, plain, show_survey, survey
from .takeover import plan_takeover

GIB = 1 << 30
LIBRARIES = ("enginebay", "torch", "transformers", "tokenizers", "llguidance", "grpcio")
# A load only warns of a misspelt key, but nobody means to have one.
SIGN_OF_MISSPELLING = "did you mean"


def doctor(
    config: Annotated[
        Path | None,
        typer.Option("--config", metavar="PATH", help="A model's YAML, or a models folder."),
    ] = None,
    backends: Annotated[
        Path | None,
        typer.Option(
            "--backends",
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="LocalAI's --backends-path, if it is not beside the models folder.",
        ),
    ] = None,
) -> None:
    """Show the hardware and engines, and check models without loading their weights."""
    engine, installs = current_engine(), find_installs()
    console = Console(highlight=False)
    _show(console, "Hardware", _describe_hardware())
    _show(console, "Engines", [(e, _describe_engine(e, installs.get(e))) for e in ENGINES])
    _show(console, "This environment", _describe_environment(engine))

    warnings, problems = [], []
    if engine != SCRIPTED and engine not in installs:
        problems.append(f"{engine} is not installed; {how_to_install(engine)}")
    if engine != SCRIPTED and (problem := explain_unusable_gpu(engine)):
        warnings.append(problem)
    if config:
        folder = config if config.is_dir() else config.parent
        backends = backends.resolve() if backends else find_sibling(folder, "backends")
        if listings := _list_several(config):
            problems += _check_several(config, listings, installs, backends)
        elif config.is_dir():
            problems.append(f"{config} has no .yaml or .yml file; name LocalAI's models folder")
        else:
            _report_one(console, _check_one(config, installs, backends), warnings, problems)
    for label, style, messages in (("warning", "yellow", warnings), ("problem", "red", problems)):
        for message in messages:
            console.print(Text(f"{label}:", style), plain(message), soft_wrap=True)
    if problems:
        sys.exit(1)
    console.print("No problems found.", style="green")


def _list_several(path: Path) -> list[Listing]:
    """The models in a folder, or in a file that lists more than one."""
    if not path.is_dir():
        listings = list_models([path])
        return listings if len(listings) > 1 else []
    try:
        return read_models_dir(path)
    except LoadError as error:
        fail(str(error))


def _check_several(
    path: Path, listings: list[Listing], installs: dict[str, Install], backends: Path | None
) -> list[str]:
    try:
        folder = BackendsDir(backends) if backends else None
        plan = plan_takeover(folder, installs, find_root(), stock=True)
    except (LoadError, OSError) as error:
        return [f"cannot read the backends folder: {error}"]
    will_fail = show_survey(path, survey(listings, plan))
    return ["some models will fail, as listed above"] if will_fail else []


def _check_one(path: Path, installs: dict[str, Install], backends: Path | None) -> Diagnosis:
    """On the engine that `backend:` names, unless `--engine` has chosen another."""
    engine = here = current_engine()
    try:
        backend = (definition := read_only_definition(path)).text("backend")
    except LoadError as error:
        return Diagnosis(Verdict.WILL_FAIL, [str(error)])
    if backend and here == ENGINES[0] and (engine := engine_of(backend)) is None:
        return Diagnosis(Verdict.NOT_OURS, [f"it stays on LocalAI's {backend} backend"])
    case = Case(str(path.absolute()), backends_dir=str(backends) if backends else None)
    if engine == here:
        examination = Examination(case, engine)
        examination.resolve()
        diagnosis = examination.finish()
    elif engine in installs:
        (diagnosis,) = diagnose_in(installs[engine], [case])
    else:
        return not_installed(engine)
    # `serve` would fail on a model whose files are out of reach. A gallery's entry is not served.
    is_unread = diagnosis.verdict == Verdict.UNCHECKED and not diagnosis.facts
    if is_unread and not definition.is_gallery_entry:
        diagnosis.verdict = Verdict.WILL_FAIL
    return diagnosis


def _report_one(
    console: Console, diagnosis: Diagnosis, warnings: list[str], problems: list[str]
) -> None:
    verdict = str(diagnosis.verdict)
    if diagnosis.verdict == Verdict.WILL_FAIL:
        problems += diagnosis.reasons
    else:
        verdict += f": {'; '.join(diagnosis.reasons)}"
    for warning in diagnosis.warnings:
        (problems if SIGN_OF_MISSPELLING in warning else warnings).append(warning)
    _show(console, "Model", [("verdict", verdict), *diagnosis.facts])


def _describe_hardware() -> list[tuple[str, str]]:
    memory = psutil.virtual_memory()
    return [
        ("system", f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} CPU threads"),
        ("memory", f"{memory.available / GIB:.1f} of {memory.total / GIB:.1f} GiB available"),
        *_describe_gpus(),
    ]


def _describe_gpus() -> list[tuple[str, str]]:
    try:
        gpus = find_nvidia_gpus()
    except OSError as error:
        return [("GPU", str(error))]
    rows = [
        (
            f"GPU {index}",
            f"{gpu.name}, {gpu.free_memory} free of {gpu.total_memory}, driver {gpu.driver}",
        )
        for index, gpu in enumerate(gpus)
    ]
    return rows or [("GPU", "AMD" if AMD_DEVICE.exists() else "no NVIDIA or AMD driver")]


def _describe_engine(engine: str, install: Install | None) -> str:
    if install is None:
        return f"not installed; {how_to_install(engine)}"
    if install.version is None:
        return f"your own build, through {install.environment}"
    pinned = pinned_version(engine)
    is_pinned = install.version.partition("+")[0] == pinned
    note = "" if is_pinned else f" (the supported release is {pinned})"
    return f"{install.version}{note} in {install.environment}"


def _describe_environment(engine: str) -> list[tuple[str, str]]:
    versions = [
        (name, next((found.version for found in metadata.distributions(name=name)), "absent"))
        for name in LIBRARIES
    ]
    return [("engine", engine), ("python", platform.python_version()), *versions]


def _show(console: Console, title: str, rows: list[tuple[str, str]]) -> None:
    if rows:
        console.print(title, style="bold")
        width = max(len(label) for label, _ in rows)
        for label, value in rows:
            console.print(Text(f"  {label:{width}} ", "cyan"), plain(value), soft_wrap=True)
        console.print()
