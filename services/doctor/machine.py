"""Describes the hardware, the engines installed and this process's environment."""

import platform
from importlib import metadata

import psutil

from ...backends import ENGINES
from ...backends.shared.gpu import AMD_DEVICE, find_nvidia_gpus
from ...backends.shared.versions import pinned_version
from ..localai.registration.installs import Install, how_to_install
from .report import Rows

GIB = 1 << 30
LIBRARIES = ("enginebay", "torch", "transformers", "tokenizers", "llguidance", "grpcio")


def describe_hardware() -> Rows:
    memory = psutil.virtual_memory()
    return [
        ("system", f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} CPU threads"),
        ("memory", f"{memory.available / GIB:.1f} of {memory.total / GIB:.1f} GiB available"),
        *_describe_gpus(),
    ]


def describe_engines(installs: dict[str, Install]) -> Rows:
    return [(engine, _describe_engine(engine, installs.get(engine))) for engine in ENGINES]


def _describe_gpus() -> Rows:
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


def describe_environment(engine: str) -> Rows:
    versions = [
        (name, next((found.version for found in metadata.distributions(name=name)), "absent"))
        for name in LIBRARIES
    ]
    return [("engine", engine), ("python", platform.python_version()), *versions]
