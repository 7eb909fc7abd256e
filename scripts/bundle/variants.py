"""What a package is for, which follows from its build of torch, or from having none."""

import logging
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

from . import BundleError

log = logging.getLogger("package")

VARIANTS = ("cpu", "cuda12", "cuda13", "rocm", "gguf")
DEFAULT_BUILD = "cuda13"
"""What install.sh falls back on when PyTorch's own index is out of reach."""


def find_torch_build() -> str | None:
    spec = find_spec("torch")
    return read_torch_build(Path(spec.origin).parent) if spec and spec.origin else None


def read_torch_build(torch: Path) -> str:
    """Reads the version file of the folder `torch`, since importing torch takes seconds."""
    version = runpy.run_path(str(torch / "version.py"))
    if cuda := version.get("cuda"):
        return f"cuda{cuda.partition('.')[0]}"
    if version.get("hip"):
        return "rocm"
    return "xpu" if version.get("xpu") else "cpu"


def choose_variant(wanted: str | None, torch_build: str | None) -> str:
    """The variant that this environment makes, if it will do where `wanted` was asked for."""
    variant = torch_build or "gguf"
    if (wanted, variant) == ("cpu", DEFAULT_BUILD):
        log.warning(
            "Warning: torch's CPU build is out of reach, so this packages the default one. It runs "
            "on a CPU too, but is several gigabytes larger"
        )
    elif wanted not in (None, variant):
        raise BundleError(
            f"the {wanted} variant was asked for, but {sys.prefix} holds the {variant} one; "
            "delete that folder, and build where PyTorch's index can be reached"
        )
    return variant
