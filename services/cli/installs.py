"""Which engines are installed, and the command that starts each."""

import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ...backends import ENGINES
from ...common.config.engines import ENGINE_TABLE


@dataclass(frozen=True, slots=True)
class Install:
    engine: str
    version: str | None
    """None for a build of the user's own, whose packages are elsewhere."""
    environment: Path
    command: tuple[str, ...]
    """Takes the arguments of `enginebay`."""


def find_root() -> Path | None:
    """The checkout or packaged folder that this runs from; None for an installed wheel."""
    for root in (Path(__file__).resolve().parents[2], Path(sys.prefix).parent.parent):
        if (root / "run.sh").is_file() and (root / ".venvs").is_dir():
            return root
    return None


def find_installs() -> dict[str, Install]:
    """Each engine that run.sh has an environment for; with no run.sh, those in this one."""
    root = find_root()
    found = (_under_root(e, root) if root else _in_this_environment(e) for e in ENGINES)
    return {install.engine: install for install in found if install}


def _under_root(engine: str, root: Path) -> Install | None:
    environment = root / ".venvs" / engine
    version = _version(engine, [str(path) for path in environment.glob("lib/*/site-packages")])
    is_external = (environment / "external").exists()  # From `install.sh --python`.
    if not ((version or is_external) and (environment / "bin" / "enginebay").is_file()):
        return None
    return Install(engine, version, environment, (str(root / "run.sh"), "--engine", engine))


def _in_this_environment(engine: str) -> Install | None:
    version = _version(engine, sys.path)
    # transformers is always there, for its tokenizers; the extra adds what runs a model.
    needs = ("torch", "accelerate") if engine == "transformers" else ()
    if version is None or not all(_package_version(name, sys.path) for name in needs):
        return None
    command = (sys.executable, "-P", "-m", "enginebay.services.cli", "--engine", engine)
    return Install(engine, version, Path(sys.prefix), command)


def _version(engine: str, path: list[str]) -> str | None:
    return next(
        filter(None, (_package_version(name, path) for name in ENGINE_TABLE[engine].packages)), None
    )


def _package_version(name: str, path: list[str]) -> str | None:
    return next((found.version for found in metadata.distributions(name=name, path=path)), None)
