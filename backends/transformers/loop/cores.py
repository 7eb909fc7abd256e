"""How many threads the engine may keep busy."""

import math
import os
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def count_threads(wanted: int | None) -> int:
    """`wanted`, else `OMP_NUM_THREADS`, else the physical cores; never more than are allowed.

    LocalAI sends the host's core count, which may be far more than its container may use.
    """
    variable = os.environ.get("OMP_NUM_THREADS", "")
    wanted = wanted or (int(variable) if variable.isdecimal() else 0)
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    limits = (wanted or psutil.cpu_count(logical=False), affinity, os.cpu_count(), cpu_quota())
    return min(filter(None, limits), default=1)


def cpu_quota(root: Path = CGROUP_ROOT, own: Path = OWN_CGROUPS) -> int | None:
    """The cores that the tightest cgroup above this process allows, rounded up."""
    quotas: list[int] = []
    for line in _read(own).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own group as the root, under the name that the host gives it.
        for group in (Path(path), *Path(path).parents):
            folder = root / controllers / group.relative_to("/")
            version_1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            quota, period = _read(folder / "cpu.max").split() or version_1
            if quota.isdecimal() and period.isdecimal():
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
