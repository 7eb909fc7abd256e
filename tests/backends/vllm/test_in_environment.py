"""Runs the check_*.py files, which import vLLM, under the vLLM environment's own pytest."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ENVIRONMENT = HERE.parents[2] / ".venvs" / "vllm"
WITH_VARIABLES = (
    'set -a; [[ ! -f $0/enginebay.env ]] || . "$0/enginebay.env"; exec "$0/bin/python" "$@"'
)


def run_checks(*args):
    command = ["bash", "-c", WITH_VARIABLES, ENVIRONMENT, "-m", "pytest", "-q", *args]
    result = subprocess.run(command, cwd=HERE, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


@pytest.mark.engines
def test_arguments_and_signatures():
    run_checks("check_api.py")


@pytest.mark.engines
@pytest.mark.slow
def test_running_engines():
    run_checks("check_engine.py")
