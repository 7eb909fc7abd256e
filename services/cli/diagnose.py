"""`enginebay diagnose`, which `doctor` and `register` run in each engine's environment.

It reads a JSON list of cases, and writes a line of JSON for each as soon as it is checked.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from ...common.config.download import go_offline, leave_cache_alone
from .arguments import current_engine
from .diagnosis import Case, Diagnosis, Examination, Verdict
from .installs import Install

NUM_FETCHERS = 8


def diagnose() -> None:
    """Check the models listed on standard input. For Enginebay's own use."""
    cases = msgspec.convert(json.load(sys.stdin), list[Case])
    results = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Engines print.
    examinations = [Examination(case, current_engine()) for case in cases]
    with tempfile.TemporaryDirectory(prefix="enginebay-") as scratch:
        os.environ["HF_MODULES_CACHE"] = os.path.join(scratch, "modules")
        with leave_cache_alone(Path(scratch)), ThreadPoolExecutor(NUM_FETCHERS) as fetchers:
            list(fetchers.map(Examination.resolve, examinations))
        go_offline()  # An engine would fetch what its own arguments name, weights and all.
        for examination in examinations:
            results.write(_encode(examination.finish()) + b"\n")


def diagnose_in(install: Install, cases: Sequence[Case]) -> list[Diagnosis]:
    """Check the cases in the engine's own environment. One that crashes it harms no other."""
    diagnoses: list[Diagnosis] = []
    num_crashes = 0
    while rest := cases[len(diagnoses) :]:
        command, request = [*install.command, "diagnose"], _encode(list(rest))
        result = subprocess.run(command, input=request, capture_output=True, env=install.variables)
        lines = [line for line in result.stdout.split(b"\n")[:-1] if line.startswith(b'{"verdict"')]
        diagnoses += [msgspec.convert(json.loads(line), Diagnosis) for line in lines]
        if len(lines) < len(rest):
            cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            reason = f"the check on {install.engine} ended with status {result.returncode}: {cause}"
            # After two in a row, the fault is more likely the environment's than a model's.
            num_crashes = 1 if lines else num_crashes + 1
            num_lost = len(rest) if num_crashes > 1 else 1
            diagnoses += [Diagnosis(Verdict.UNCHECKED, [reason]) for _ in range(num_lost)]
    return diagnoses


def _encode(value: object) -> bytes:
    """Unlike msgspec's JSON, the standard library's can carry a file name that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(value)).encode()
