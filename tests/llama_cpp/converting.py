"""Runs the modules that build tiny models and pass them through llama.cpp's converter."""

import hashlib
import subprocess
import sys
from pathlib import Path

from benchmarks import models, peers
from tests.harness import ROOT


def converted_by(builder, *helpers):
    """The folder that `builder` fills. It is kept until that module or a helper changes."""
    sources = b"".join(Path(module.__file__).read_bytes() for module in (builder, *helpers))
    name = builder.__name__.rpartition(".")[2]
    folder = models.STORE / f"{name}-{hashlib.sha256(sources).hexdigest()[:8]}"
    command = [sys.executable, "-m", builder.__name__, peers.LLAMA_CPP_SOURCE, folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder
