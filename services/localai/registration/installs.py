"""Which engines are installed, and the command that starts each."""

import os
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ....backends import ENGINES
from ....common.config.engines import ENGINE_TABLE
from .names import own_name


@dataclass(frozen=True, slots=True)
class Install:
    engine: str
    version: str | None
    """None for a build of the user's own, whose packages are elsewhere."""
    environment: Path
    command: tuple[str, ...]
    """Takes the arguments of `enginebay`."""

    @property
    def is_marked_for_cpu(self) -> bool:
        """Whether it is a build for tests, from `make engine-envs`, or a package's CPU variant."""
        variant = self.environment / "variant"
        is_cpu_package = variant.is_file() and variant.read_text().strip() == "cpu"
        return is_cpu_package or (self.environment / "test-build").exists()

    @property
    def lacks_torch(self) -> bool:
        """The bare package does. A build of the user's own keeps its packages elsewhere."""
        return self.version is not None and not _package_version(
            "torch", _site_packages(self.environment)
        )

    @property
    def has_cpu_torch(self) -> bool:
        return (_package_version("torch", _site_packages(self.environment)) or "").endswith("+cpu")

    @property
    def variables(self) -> dict[str, str]:
        """For starting it from here: without what run.sh exported for this process's engine."""
        own = Path(sys.prefix, "enginebay.env")
        is_other = own.is_file() and own.parent.resolve() != self.environment.resolve()
        exported = re.findall(r"(?m)^\s*(?:export )?(\w+)=", own.read_text()) if is_other else []
        return {name: value for name, value in os.environ.items() if name not in exported}


def find_root() -> Path | None:
    """The checkout or packaged folder that this runs from; None for an installed wheel."""
    for root in (Path(__file__).resolve().parents[3], Path(sys.prefix).parent.parent):
        if (root / "run.sh").is_file() and (root / ".venvs").is_dir():
            return root
    return None


def find_installs() -> dict[str, Install]:
    """Each engine that run.sh has an environment for; with no run.sh, those in this one."""
    root = find_root()
    found = (_under_root(e, root) if root else _in_this_environment(e) for e in ENGINES)
    return {install.engine: install for install in found if install}


def how_to_install(engine: str) -> str:
    if (root := find_root()) is None:
        return f"install enginebay[{engine}]"
    if (root / "install.sh").is_file():
        return f"run ./install.sh {engine}"
    return f"install the package {own_name(engine)}"


def _under_root(engine: str, root: Path) -> Install | None:
    environment = root / ".venvs" / engine
    version = _version(engine, _site_packages(environment))
    is_external = (environment / "external").exists()  # From `install.sh --python`.
    if not ((version or is_external) and (environment / "bin" / "enginebay").is_file()):
        return None
    return Install(engine, version, environment, (str(root / "run.sh"), "--engine", engine))


def _in_this_environment(engine: str) -> Install | None:
    if (version := _version(engine, sys.path)) is None:
        return None
    command = (sys.executable, "-P", "-m", "enginebay.services.cli", "--engine", engine)
    return Install(engine, version, Path(sys.prefix), command)


def _site_packages(environment: Path) -> list[str]:
    if environment == Path(sys.prefix):
        return sys.path
    return [str(path) for path in environment.glob("lib/*/site-packages")]


def _version(engine: str, path: list[str]) -> str | None:
    return next(
        filter(None, (_package_version(name, path) for name in ENGINE_TABLE[engine].packages)), None
    )


def _package_version(name: str, path: list[str]) -> str | None:
    return next((found.version for found in metadata.distributions(name=name, path=path)), None)
