"""Whether a package starts as fast as the checkout that it was built from."""

import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from rich.table import Table

from . import sides
from .compare import Bench, console
from .start import first_token

PATHS = {"compiled step": [], "torch": ["cpu_kernels:off"]}


def package(bench: Bench) -> None:
    """Spawn to first token from a read-only copy of dist/enginebay, against this checkout."""
    built = sides.ROOT / "dist" / "enginebay"
    if not built.is_dir():
        console.print("there is no package, so this is left out; run `make package`")
        return
    copy = Path(bench.enter_context(tempfile.TemporaryDirectory()), "a copy")
    shutil.copytree(built, copy, symlinks=True, copy_function=shutil.copy)  # New mtimes.
    subprocess.run(["chmod", "-R", "a-w", copy], check=True)

    table = Table("", "Checkout, s", "Package, s", "Ratio")
    for name, options in PATHS.items():
        seconds: dict[Path, list[float]] = {sides.ROOT: [], copy: []}
        for number in range(bench.rounds + 1):
            for root in reversed(seconds) if number % 2 else seconds:
                with first_token(root, options) as (_, taken):
                    seconds[root].append(taken)
        # The first round fills the caches.
        checkout, packaged = (statistics.median(rounds[1:]) for rounds in seconds.values())
        table.add_row(name, f"{checkout:.2f}", f"{packaged:.2f}", f"{packaged / checkout:.2f}")
    console.print(table)
