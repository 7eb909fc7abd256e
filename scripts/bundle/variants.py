"""The kind of hardware that a package is for, which follows from its build of torch."""

import runpy
import sys
from importlib import metadata
from pathlib import Path

from . import BundleError

VARIANTS = ("cpu", "cuda12", "cuda13", "rocm")
DEFAULT_BUILD = "cuda13"
"""What install.sh falls back on when PyTorch's own index is out of reach."""


def find_torch_build() -> str:
    return read_torch_build(Path(str(metadata.distribution("torch").locate_file("torch"))))


def read_torch_build(torch: Path) -> str:
    """Reads the version file of the folder `torch`, since importing torch takes seconds."""
    version = runpy.run_path(str(torch / "version.py"))
    if cuda := version.get("cuda"):
        return f"cuda{cuda.partition('.')[0]}"
    if version.get("hip"):
        return "rocm"
    return "xpu" if version.get("xpu") else "cpu"


def choose_variant(engine: str, wanted: str | None, torch_build: str, has_gpu: bool) -> str:
    """`wanted` if this torch can serve it; with none wanted, what suits the building machine."""
    can_drop_gpu_code = engine == "transformers" and torch_build == DEFAULT_BUILD
    if wanted is None:
        return "cpu" if can_drop_gpu_code and not has_gpu else torch_build
    if wanted != torch_build and not (wanted == "cpu" and can_drop_gpu_code):
        raise BundleError(
            f"the {wanted} variant was asked for, but {sys.prefix} has torch's {torch_build} "
            "build; delete that folder, and build where PyTorch's index is in reach"
        )
    return wanted
