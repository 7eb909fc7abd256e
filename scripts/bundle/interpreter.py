"""Copies the running Python, and makes the copy independent of where it was installed.

uv's relocatable Python would be simpler, but it is downloaded from GitHub, where a build must need
only a package index. It is also not the Python for which an environment's plugins were compiled.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from . import elf

STDLIB = Path(sysconfig.get_path("stdlib"))
UNUSED = shutil.ignore_patterns(
    *("__pycache__", "site-packages", "dist-packages", "sitecustomize.py", "EXTERNALLY-MANAGED"),
    *("config-3.*", "ensurepip", "idlelib", "test", "tkinter", "turtledemo"),
    *("_curses*.so", "_dbm*.so", "_gdbm*.so", "_test*.so", "_tkinter*.so", "nis*.so"),
    "readline*.so",
)


def private_prefixes() -> set[str]:
    """Where this Python is installed, unless that is a place as common as /usr."""
    found = {sys.base_prefix, os.path.realpath(sys.base_prefix), sysconfig.get_config_var("prefix")}
    return {prefix for prefix in found if prefix.count("/") > 1 and prefix != "/usr/local"}


def copy(prefix: Path) -> Path:
    """Copy the interpreter and the libraries that it links to. Returns its site-packages."""
    library = prefix / "lib" / STDLIB.name
    shutil.copytree(STDLIB, library, ignore=UNUSED, ignore_dangling_symlinks=True)
    (library / "site-packages").mkdir()
    if "deb_system" in sysconfig.get_scheme_names():  # Debian's Python looks here instead.
        (library / "dist-packages").symlink_to("site-packages")
    if sys.platlibdir != "lib":
        (prefix / sys.platlibdir).symlink_to("lib")
    if (headers := Path(sysconfig.get_path("include"))).is_dir():
        _copy_headers(headers, prefix / "include" / headers.name)

    (prefix / "bin").mkdir()
    executable = Path(sys.executable).resolve()
    shutil.copy(executable, prefix / "bin" / "python")
    for name in ("python3", STDLIB.name):
        (prefix / "bin" / name).symlink_to("python")
    modules = [STDLIB / module.relative_to(library) for module in elf.find_binaries(library)]
    needed = {
        n: p for binary in (executable, *modules) for n, p in elf.resolve_needed(binary).items()
    }
    for name, path in needed.items():
        if not elf.HOST_LIBRARIES.match(os.path.basename(name)):
            shutil.copy(path, prefix / "lib" / os.path.basename(name))
    return library / "site-packages"


def relocate(prefix: Path) -> None:
    """Point the binaries that were built with this Python at the package's own libraries.

    LD_LIBRARY_PATH would do that too, but every program that the backend starts would inherit it.
    """
    site_packages = prefix / "lib" / STDLIB.name / "site-packages"
    originals = tuple(private_prefixes())
    for binary in elf.find_binaries(prefix):
        search_path = elf.read_linkage(binary).search_path
        others = [folder for folder in search_path if not folder.startswith(originals)]
        is_pythons = not binary.is_relative_to(site_packages) and (
            binary.parent != prefix / "bin" or binary.name == "python"
        )
        if is_pythons or others != search_path:
            binary.chmod(0o755)
            # Debugging information is most of such a file, and names the builder's folders.
            elf.run("strip", "--strip-debug", binary)
            own = f"$ORIGIN/{os.path.relpath(prefix / 'lib', binary.parent)}"
            elf.run("patchelf", "--force-rpath", "--set-rpath", ":".join([own, *others]), binary)
            _blank(binary, originals)
    for settings in site_packages.parent.glob("_sysconfig*"):
        _blank(settings, originals)


def _copy_headers(source: Path, target: Path) -> None:
    """Triton compiles its launchers against these at run time."""
    shutil.copytree(source, target)
    # Debian's pyconfig.h only includes the real one, which is in a folder for the architecture.
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    if (real := source.parent / multiarch / source.name / "pyconfig.h").is_file():
        shutil.copy(real, target)


def _blank(path: Path, prefixes: tuple[str, ...]) -> None:
    """Overwrite the prefix that Python was configured with, at the same length.

    Python only falls back on it when it finds no library beside its executable. The last folder's
    name stays, since a linker lets strings share their ends: in `/opt/3.11.7`, that is also where
    Python keeps its version.
    """
    content = path.read_bytes()
    for prefix in map(os.fsencode, prefixes):
        parent, name = os.path.split(prefix)
        content = content.replace(prefix, b"/".ljust(len(parent), b"_") + b"/" + name)
    path.write_bytes(content)
