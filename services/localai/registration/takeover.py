"""What `register` would do to a backends folder, and so which `backend:` names reach Enginebay."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ....backends.shared.gpu import may_have_gpu
from .backends_dir import RPC_SERVER, RUN_FILE, BackendsDir, read_metadata
from .installs import Install
from .names import LLAMA_CPP, STOCK_NAMES, engine_of, is_cpu_build, own_name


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
    backends: BackendsDir | None,
    installs: dict[str, Install],
    root: Path | None,
    names: Collection[str],
) -> Takeover:
    """`names` are the stock names to take. `root` is the folder that this runs from."""
    plan = Takeover(backends, installs)
    plan.entries = {own_name(engine): install for engine, install in installs.items()}
    taken_before: dict[str, Install] = {}
    for name in STOCK_NAMES:
        install = installs.get(engine_of(name) or "")
        if install is None:
            plan.left[name] = "that engine is not installed"
        elif name not in names and plan.reaches_us(name):
            taken_before[name] = install  # It follows this installation, which may have moved.
        elif name not in names:
            plan.left[name] = f"only --replace-{name if name == LLAMA_CPP else 'stock'} takes it"
        elif reason := _why_unfit(name, install, backends):
            plan.left[name] = reason
        else:
            plan.entries[name] = install
    if backends is None:
        return plan
    home = _find_home(backends, root) if root else []
    plan.kept = {entry.name for entry in home}
    plan.kept |= {alias for entry in home if (alias := read_metadata(entry).get("alias"))}
    plan.entries = {name: each for name, each in plan.entries.items() if name not in plan.kept}
    plan.shadows = [entry for entry in backends.find_shadows(plan.entries) if entry not in home]
    plan.entries |= taken_before
    return plan


def _find_home(backends: BackendsDir, root: Path) -> list[Path]:
    """The entry that holds this installation, if there is one, and the meta entries for it."""
    root = root.resolve()
    home = next((path for path in (root, *root.parents) if path.parent == backends.path), None)
    if home is None:
        return []
    others = (path.parent for path in backends.path.glob("*/metadata.json"))
    return [home, *(e for e in others if read_metadata(e).get("meta_backend_for") == home.name)]


def _why_unfit(name: str, install: Install, backends: BackendsDir | None) -> str | None:
    if name == LLAMA_CPP:  # Where that would use a GPU, each model is handed over to it.
        return None
    if name == "transformers" and install.lacks_torch:
        return "this installation has no torch, and serves only GGUF files"
    # A CPU build of torch is right for a machine with no GPU, whatever its stock backend is called.
    is_for_cpu = install.is_marked_for_cpu or (install.has_cpu_torch and may_have_gpu())
    if is_for_cpu and backends and (builds := _gpu_builds(backends, name)):
        return (
            f"Enginebay's {name} is a CPU build, and would replace {', '.join(builds)}; install "
            f"it for the GPU, or name {own_name(name)} in the models that should use it"
        )
    return None


def _gpu_builds(backends: BackendsDir, engine: str) -> list[str]:
    shadows = backends.find_shadows([engine])
    builds = {read_metadata(entry).get("meta_backend_for") or entry.name for entry in shadows}
    return sorted(name for name in builds if not is_cpu_build(name))


def link_llama_cpp(backends: BackendsDir) -> None:
    """Keep working what needs the stock llama-cpp itself: its RPC server, and its builds' names."""
    stock = backends.find_stock(LLAMA_CPP)
    if stock and (stock / RPC_SERVER).exists():
        backends.link(LLAMA_CPP, stock / RPC_SERVER)
    ours = backends.ours()
    for name in {entry.name for entry in backends.aside() if LLAMA_CPP in entry.name} - {LLAMA_CPP}:
        is_free = backends.path / name in ours or not os.path.lexists(backends.path / name)
        if is_free and (build := backends.find_stock(name)):
            backends.link(name, build / RUN_FILE)
