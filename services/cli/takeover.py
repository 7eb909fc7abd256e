"""What `register` would do to a backends folder, and so which `backend:` names reach Enginebay."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from ...backends.shared.gpu import AMD_DEVICE
from ..localai.backend_names import STOCK_ENGINES, engine_of, own_name
from ..localai.backends_dir import BackendsDir, read_metadata
from .installs import Install


@dataclass(slots=True)
class Takeover:
    backends: BackendsDir | None
    installs: dict[str, Install]
    entries: dict[str, Install] = field(default_factory=dict)
    """The entries to write, by name."""
    kept: set[str] = field(default_factory=set)
    """The names that this installation has already, since LocalAI installed it in the folder."""
    shadows: list[Path] = field(default_factory=list)
    """Others' entries, to be moved aside."""
    left: dict[str, str] = field(default_factory=dict)
    """The stock names that stay as they are, each with the reason."""

    def reaches_us(self, name: str) -> bool:
        registered = [entry.name for entry in self.backends.ours()] if self.backends else []
        return name in (*self.entries, *self.kept, *registered)

    def displaces(self, name: str) -> bool:
        """Whether `name` is a stock build, such as cuda12-vllm, that LocalAI will not find."""
        if name in [entry.name for entry in self.shadows]:
            return True
        is_in_place = self.backends is not None and (self.backends.path / name).is_dir()
        return not is_in_place and self.reaches_us(engine_of(name) or "")


def plan_takeover(
    backends: BackendsDir | None, installs: dict[str, Install], root: Path | None, *, stock: bool
) -> Takeover:
    """With `stock`, as for `--replace-stock`. `root` is the folder that this runs from."""
    plan = Takeover(backends, installs)
    plan.entries = {own_name(engine): install for engine, install in installs.items()}
    for engine in STOCK_ENGINES:
        if reason := _why_left(engine, installs.get(engine), backends, stock):
            plan.left[engine] = reason
        else:
            plan.entries[engine] = installs[engine]
    if backends is None:
        return plan
    home = _find_home(backends, root) if root else []
    plan.kept = {entry.name for entry in home}
    plan.kept |= {alias for entry in home if (alias := read_metadata(entry).get("alias"))}
    plan.entries = {name: each for name, each in plan.entries.items() if name not in plan.kept}
    plan.shadows = [entry for entry in backends.find_shadows(plan.entries) if entry not in home]
    return plan


def _find_home(backends: BackendsDir, root: Path) -> list[Path]:
    """The entry that holds this installation, if there is one, and the meta entries for it."""
    root = root.resolve()
    home = next((path for path in (root, *root.parents) if path.parent == backends.path), None)
    if home is None:
        return []
    others = (path.parent for path in backends.path.glob("*/metadata.json"))
    return [home, *(e for e in others if read_metadata(e).get("meta_backend_for") == home.name)]


def _why_left(
    engine: str, install: Install | None, backends: BackendsDir | None, stock: bool
) -> str | None:
    if not stock:
        return "only --replace-stock takes it"
    if install is None:
        return "that engine is not installed"
    # A CPU build of torch is right for a machine with no GPU, whatever its stock backend is called.
    has_gpu = shutil.which("nvidia-smi") is not None or AMD_DEVICE.exists()
    is_for_cpu = install.is_marked_for_cpu or (install.has_cpu_torch and has_gpu)
    if is_for_cpu and backends and (builds := _gpu_builds(backends, engine)):
        return (
            f"Enginebay's {engine} is a CPU build, and would replace {', '.join(builds)}; install "
            f"it for the GPU, or name {own_name(engine)} in the models that should use it"
        )
    return None


def _gpu_builds(backends: BackendsDir, engine: str) -> list[str]:
    """LocalAI names a build for its hardware. One that is not named for the CPU may use a GPU."""
    shadows = backends.find_shadows([engine])
    builds = {read_metadata(entry).get("meta_backend_for") or entry.name for entry in shadows}
    return sorted(name for name in builds if not name.startswith("cpu-"))
