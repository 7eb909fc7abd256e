"""Copies the environment's installed libraries and programs, less those that serving never uses."""

import os
import re
import shutil
import sys
import sysconfig
import tomllib
import zipfile
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from . import BundleError

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
PYPROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"
# A script's line for its interpreter, or the three lines that stand in for it if the path is odd.
SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*python.*\n")
UNUSED_FOLDERS = re.compile(r".*/__pycache__|(networkx|scipy|sklearn|sympy)/(.*/)?tests")
LOCAL_FILES = ("_virtualenv.pth", "_virtualenv.py", "direct_url.json", "uv_cache.json")

Requirements = Mapping[str, list[str]]
"""What each installed distribution requires."""


def copy(prefix: Path, site_packages: Path, engine: str, variant: str, wheel: Path) -> None:
    """Our wheel takes the place of the editable install, which points at the checkout."""
    found = metadata.distributions(path=[str(SITE_PACKAGES)])
    installed = {str(canonicalize_name(each.name)): each for each in found}
    requirements = {name: each.requires or [] for name, each in installed.items()}
    tools = tomllib.loads(PYPROJECT.read_text())["dependency-groups"]["dev"]
    unwanted = {"enginebay", *find_development_only(requirements, f"enginebay[{engine}]", tools)}
    if variant == "gguf":
        unwanted.add("av")  # FFmpeg is a fifth of its size, and video and audio need torch anyway.
    kept = installed.keys() - unwanted
    left_out = _files_of(installed[n] for n in unwanted) - _files_of(installed[n] for n in kept)

    _copy_libraries(site_packages, left_out)
    _copy_programs(prefix / "bin", left_out)
    if outside := next(site_packages.glob("__editable__*"), None):
        raise BundleError(f"{outside.name} is an editable install; reinstall it as an ordinary one")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site_packages)


def find_development_only(installed: Requirements, product: str, tools: list[str]) -> set[str]:
    """What only `install.sh --dev` brought. A plugin that the user added stays."""
    if any(canonicalize_name(Requirement(tool).name) not in installed for tool in tools):
        return set()
    for_tools = _with_dependencies(installed, tools)
    return for_tools - _with_dependencies(installed, [product, *(installed.keys() - for_tools)])


def _with_dependencies(installed: Requirements, roots: list[str]) -> set[str]:
    seen: set[tuple[str, str]] = set()
    pending = list(map(Requirement, roots))
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if name in installed and (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, installed[name])
                pending += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def _files_of(distributions: Iterable[metadata.Distribution]) -> set[str]:
    files = (file for each in distributions for file in each.files or ())
    return {os.path.normpath(SITE_PACKAGES / file) for file in files}


def _copy_libraries(target: Path, left_out: set[str]) -> None:
    """File by file, so that no empty folder is left to pass for an installed library."""
    for folder, subfolders, names in os.walk(SITE_PACKAGES, followlinks=True):
        relative = os.path.relpath(folder, SITE_PACKAGES)
        subfolders[:] = [n for n in subfolders if not UNUSED_FOLDERS.fullmatch(f"{relative}/{n}")]
        destination = target / relative
        for source in (Path(folder, name) for name in names if name not in LOCAL_FILES):
            if str(source) not in left_out and source.exists():
                destination.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, destination)


def _copy_programs(target: Path, left_out: set[str]) -> None:
    """Tools that engines run, such as ninja. run.sh puts them, and our Python, on the PATH."""
    for program in Path(sys.prefix, "bin").iterdir():
        is_the_venvs = program.name.startswith(("python", "pydoc", "activate", "deactivate"))
        if is_the_venvs or program.is_dir() or str(program) in left_out:
            continue
        content = program.read_bytes()
        if shebang := SHEBANG.match(content):
            content = b"#!/usr/bin/env python\n" + content[shebang.end() :]
        (target / program.name).write_bytes(content)
        (target / program.name).chmod(0o755)
