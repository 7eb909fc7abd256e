"""vLLM's own command line, which `local-ai p2p-worker vllm` runs through the backend's run.sh."""

import os
import sys
from typing import NoReturn

from ...common.errors import LoadError
from ..shared.versions import describe_mismatch, installed_version


def exec_vllm(argv: list[str]) -> NoReturn:
    """Become `vllm ARGV`, such as `serve MODEL --headless`, so that signals reach vLLM itself."""
    if installed_version("vllm") is None:
        raise LoadError(describe_mismatch("vllm", "it is missing"))
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # -P keeps the current folder off the path: in a backends folder, "vllm" is another thing.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *argv])
