"""What a package must pass before it takes the place of the last one."""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import BundleError, elf
from .interpreter import private_prefixes

log = logging.getLogger("package")

LOCALAI_GLIBC = (2, 39)
"""LocalAI's container images are Ubuntu 24.04."""
STAYS_INSIDE = """
import ssl, sys
import enginebay.services.server.process
outside = [path for path in sys.path if not path.startswith(sys.argv[1])]
assert not outside, f"it imports from {outside}"
"""
RUNS_A_MODEL = """
import bitsandbytes, sentence_transformers, torch, torchvision, transformers
torchvision.transforms.functional.resize(torch.rand(3, 8, 8), [4, 4])
config = transformers.LlamaConfig(
    vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
logits = transformers.LlamaForCausalLM(config)(torch.tensor([[1, 2]])).logits
assert logits.isfinite().all()
"""


def check_paths(package: Path, site_packages: Path) -> None:
    """No file may name the builder's environment, its Python, or the folder of this build."""
    folders = {str(package), sys.prefix, os.path.realpath(sys.prefix)}
    everywhere = list(map(os.fsencode, folders))
    # Others' wheels may have been built with a Python that was installed in the same place.
    in_ours = [*everywhere, *map(os.fsencode, private_prefixes())]
    for path in elf.regular_files(package):
        is_ours = path.is_relative_to(site_packages / "enginebay")
        paths = in_ours if is_ours or not path.is_relative_to(site_packages) else everywhere
        content = path.read_bytes()
        if found := next((each for each in paths if each in content), None):
            name = path.relative_to(package)
            raise BundleError(f"{name} holds the builder's path {os.fsdecode(found)}")


def check_stands_alone(package: Path) -> None:
    """With no torch to fall back on, it needs its kernels, and only libraries that Linux has."""
    binaries = elf.find_binaries(package)
    carried = {binary.name for binary in binaries}
    for binary in binaries:
        for name in elf.read_linkage(binary).needed:
            if os.path.basename(name) not in carried and not elf.HOST_LIBRARIES.match(name):
                raise BundleError(f"{binary.relative_to(package)} needs {name}, which is missing")
    if not any(binary.match("transformers/native/lib*.so") for binary in binaries):
        raise BundleError("the CPU kernels did not compile; `make wheel` shows why")


def check_runs(prefix: Path, *, runs_torch: bool) -> None:
    """Run it with none of the builder's variables. vLLM and SGLang may need a GPU to import."""
    code = STAYS_INSIDE + (RUNS_A_MODEL if runs_torch else "")
    commands = (
        [prefix.parents[1] / "run.sh", "--version"],
        [prefix / "bin" / "python", "-I", "-B", "-c", code, prefix],
    )
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.defpath, "HOME": home, "PYTHONDONTWRITEBYTECODE": "1"}
        for command in commands:
            result = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
            if result.returncode:
                raise BundleError(f"the package does not run:\n{result.stderr[-3000:]}")


def describe(package: Path) -> str:
    """The package's size and the glibc that it needs, with a warning if LocalAI's is too old."""
    size = sum(path.stat().st_size for path in elf.regular_files(package))
    glibc = max(elf.read_linkage(binary).glibc for binary in elf.find_binaries(package))
    if glibc > LOCALAI_GLIBC:
        log.warning(
            "Warning: this machine's glibc is newer than that of LocalAI's container images, so "
            "the package will not start in them; build it with deploy/Dockerfile instead"
        )
    return f"{size / 1e9:.2f} GB, for glibc {'.'.join(map(str, glibc))} or later"
