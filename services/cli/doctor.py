"""`enginebay doctor`."""

import platform
import sys
from importlib import metadata

import psutil
from rich.console import Console
from rich.text import Text

from ...backends import ENGINES, SCRIPTED
from ...backends.shared.gpu import AMD_DEVICE, explain_unusable_gpu, find_nvidia_gpus
from ...backends.shared.versions import pinned_version
from ...common.logs import CONTROL_CHARACTERS
from .arguments import ConfigArgument, current_engine
from .diagnosis import Diagnosis, diagnose_model
from .installs import Install, find_installs, find_root

GIB = 1 << 30
LIBRARIES = ("enginebay", "torch", "transformers", "tokenizers", "llguidance", "grpcio")


def doctor(config: ConfigArgument = None) -> None:
    """Show the hardware and engines, and check a model's YAML without loading its weights."""
    engine, installs = current_engine(), find_installs()
    console = Console(highlight=False)
    _show(console, "Hardware", _describe_hardware())
    _show(console, "Engines", [(e, _describe_engine(e, installs.get(e))) for e in ENGINES])
    _show(console, "This environment", _describe_environment(engine))

    diagnosis = Diagnosis()
    if engine != SCRIPTED and engine not in installs:
        diagnosis.problems.append(f"{engine} is not installed; {_how_to_install(engine)}")
    if engine != SCRIPTED and (problem := explain_unusable_gpu(engine)):
        diagnosis.warnings.append(problem)
    if config:
        diagnose_model(config, engine, diagnosis)
        _show(console, "Model", diagnosis.facts)
    for label, style, messages in (
        ("warning", "yellow", diagnosis.warnings),
        ("problem", "red", diagnosis.problems),
    ):
        for message in messages:
            console.print(Text(f"{label}:", style), _plain(message), soft_wrap=True)
    if diagnosis.problems:
        sys.exit(1)
    console.print("No problems found.", style="green")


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
        return f"not installed; {_how_to_install(engine)}"
    if install.version is None:
        return f"your own build, through {install.environment}"
    pinned = pinned_version(engine)
    is_pinned = install.version.partition("+")[0] == pinned
    note = "" if is_pinned else f" (the supported release is {pinned})"
    return f"{install.version}{note} in {install.environment}"


def _how_to_install(engine: str) -> str:
    root = find_root()
    has_script = root and (root / "install.sh").is_file()
    return f"run ./install.sh {engine}" if has_script else f"install enginebay[{engine}]"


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
            console.print(Text(f"  {label:{width}} ", "cyan"), _plain(value), soft_wrap=True)
        console.print()


def _plain(text: str) -> Text:
    """What a file said is never markup, and never steers the terminal."""
    return Text(text.translate(CONTROL_CHARACTERS))
