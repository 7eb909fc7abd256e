"""Which release of each engine is pinned, and which is installed."""

from importlib import metadata
from pathlib import Path

from ...common.config.engines import ENGINE_TABLE


def pinned_version(engine: str) -> str:
    requirements = Path(__file__).parent.parent / engine / "requirements.txt"
    pins = (line.partition("==") for line in requirements.read_text().splitlines())
    return next(
        version for package, _, version in pins if package == ENGINE_TABLE[engine].packages[0]
    )


def installed_version(engine: str) -> str | None:
    for package in ENGINE_TABLE[engine].packages:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return None


def describe_mismatch(engine: str, problem: object) -> str:
    """The message for an import or an argument that the installed release lacks."""
    installed = installed_version(engine)
    if installed is None:
        return f"{engine} is not installed in this environment; run ./install.sh {engine}"
    if isinstance(problem, ModuleNotFoundError) and problem.name and "." not in problem.name:
        return f"the package {problem.name} is missing; ./install.sh {engine} installs it"
    return (
        f"{engine} {installed} does not work with Enginebay ({problem}); "
        f"./install.sh {engine} installs the supported {pinned_version(engine)}"
    )
