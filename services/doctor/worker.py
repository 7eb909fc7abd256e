"""Checks models in a process of their engine's own environment, since only that can import it.

The worker reads a JSON list of cases, and writes a line of JSON for each as soon as it is checked.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from .report import Case, Report, Verdict

COMMAND = "doctor_worker"
NUM_FETCHERS = 8


def check_in_worker(
    command: Sequence[str], variables: Mapping[str, str], cases: Sequence[Case]
) -> list[Report]:
    """`command` starts Enginebay. A case that crashes it harms no other."""
    reports: list[Report] = []
    num_crashes = 0
    while rest := cases[len(reports) :]:
        request = _encode(list(rest))
        result = subprocess.run(
            [*command, COMMAND], input=request, capture_output=True, env=variables
        )
        lines = [line for line in result.stdout.split(b"\n")[:-1] if line.startswith(b'{"verdict"')]
        reports += [msgspec.convert(json.loads(line), Report) for line in lines]
        if len(lines) < len(rest):
            cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            problem = f"the check ended with status {result.returncode}: {cause}"
            # After two in a row, the fault is more likely the environment's than a model's.
            num_crashes = 1 if lines else num_crashes + 1
            num_lost = len(rest) if num_crashes > 1 else 1
            reports += [Report(Verdict.UNCHECKED, problems=[problem]) for _ in range(num_lost)]
    return reports


def work(engine: str) -> None:
    from ...common.config.download import go_offline, leave_cache_alone
    from .model_check import ModelCheck

    cases = msgspec.convert(json.load(sys.stdin), list[Case])
    results = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Engines print.
    checks = [ModelCheck(case, engine) for case in cases]
    with tempfile.TemporaryDirectory(prefix="enginebay-") as scratch:
        os.environ["HF_MODULES_CACHE"] = os.path.join(scratch, "modules")
        with leave_cache_alone(Path(scratch)), ThreadPoolExecutor(NUM_FETCHERS) as fetchers:
            list(fetchers.map(lambda check: check.resolve(Path(scratch)), checks))
        go_offline()  # An engine would fetch what its own arguments name, weights and all.
        for check in checks:
            results.write(_encode(check.finish()) + b"\n")


def _encode(value: object) -> bytes:
    """Unlike msgspec's JSON, the standard library's can carry a file name that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(value)).encode()
