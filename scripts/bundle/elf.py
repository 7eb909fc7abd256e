"""Reads and edits shared libraries and executables, through binutils and patchelf."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import BundleError

HOST_LIBRARIES = re.compile(
    r"lib(c|m|mvec|dl|rt|util|pthread|resolv|gcc_s|stdc\+\+)\.so|ld-linux",
)
"""These must match the machine's loader and GPU driver, so a package never carries them."""


@dataclass(frozen=True, slots=True)
class Linkage:
    needed: list[str]
    search_path: list[str]
    glibc: tuple[int, ...]
    """The oldest release of glibc that can load the file."""


def run(*command: str | Path) -> str:
    env = os.environ | {"LC_ALL": "C"}
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    if result.returncode:
        raise BundleError(f"{command[0]} failed: {result.stderr.strip()[-2000:]}")
    return result.stdout


def regular_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def find_binaries(folder: Path) -> list[Path]:
    files = regular_files(folder)
    return [p for p in files if (".so" in p.suffixes or p.parent.name == "bin") and _is_elf(p)]


def read_linkage(binary: Path) -> Linkage:
    text = run("readelf", "--wide", "--dynamic", "--version-info", binary)
    search_paths = re.findall(r"\((?:RPATH|RUNPATH)\).*?\[(.*)\]", text)
    releases = re.findall(r"Name: GLIBC_(\d+)\.(\d+)", text)
    return Linkage(
        needed=re.findall(r"\(NEEDED\).*?\[(.*)\]", text),
        search_path=[folder for path in search_paths for folder in path.split(":")],
        glibc=max((tuple(map(int, release)) for release in releases), default=()),
    )


def resolve_needed(binary: Path) -> dict[str, Path]:
    """Where this machine's loader finds each library that `binary` needs, directly or not."""
    listing = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing)}


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
