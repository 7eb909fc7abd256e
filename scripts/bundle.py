"""Copies the running environment, its interpreter included, to a folder that works anywhere.

scripts/package.sh runs this. The result has a checkout's shape, run.sh beside .venvs/ENGINE/, but
that environment is a whole Python installation, which finds its library from its own location.
"""

import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from enginebay.services.localai.backend_names import own_name

log = logging.getLogger("package")

ROOT = Path(__file__).resolve().parent.parent
STDLIB, SITE_PACKAGES = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
UNUSED_STDLIB = {"site-packages", "dist-packages", "test", "idlelib", "tkinter", "sitecustomize.py"}
UNUSED_MODULES = ("_tkinter", "_curses", "readline", "nis", "_dbm", "_gdbm")
# These must match the machine's loader and GPU driver, so they are never carried along.
HOST_LIBRARIES = re.compile(r"lib(c|m|dl|rt|util|pthread|resolv|gcc_s|stdc\+\+)\.so|ld-linux")
DEFAULT_ENGINE = "engine=${ENGINEBAY_ENGINE:-transformers}"
LAUNCHER = """#!/bin/sh
prefix=$(CDPATH='' cd -P "$(dirname "$0")/.." && pwd)
export LD_LIBRARY_PATH="$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export PYTHONNOUSERSITE=1
unset PYTHONHOME PYTHONPATH
exec "$prefix/bin/python" -P -m enginebay.services.cli "$@"
"""


def bundle(engine: str, wheel: Path) -> Path:
    folder = ROOT / "dist" / own_name(engine)
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    prefix = draft / ".venvs" / engine
    _copy_interpreter(prefix)
    _copy_packages(prefix / "lib" / STDLIB.name / "site-packages", wheel)
    _copy_programs(prefix / "bin")
    if (variables := Path(sys.prefix, "enginebay.env")).exists():
        shutil.copy(variables, prefix)
    shutil.copy(ROOT / "LICENSE", draft)
    before, found, after = (ROOT / "run.sh").read_text().partition(DEFAULT_ENGINE)
    if not found:
        sys.exit(f"run.sh no longer has the line {DEFAULT_ENGINE}; update {__file__}")
    _write_program(draft / "run.sh", f"{before}engine={engine}{after}".encode())

    subprocess.run([draft / "run.sh", "--version"], check=True, cwd="/")
    shutil.rmtree(folder, ignore_errors=True)
    return draft.rename(folder)


def _copy_interpreter(prefix: Path) -> None:
    library = prefix / "lib" / STDLIB.name
    _copy_tree(STDLIB, library, UNUSED_STDLIB)
    (library / "dist-packages").symlink_to("site-packages")  # Where Debian's Python looks,
    (prefix / "lib64").symlink_to("lib")  # and Fedora's.
    if (headers := Path(sysconfig.get_path("include"))).is_dir():  # Triton compiles against them.
        _copy_tree(headers, prefix / "include" / headers.name, set())

    (prefix / "bin").mkdir()
    shutil.copy(Path(sys.executable).resolve(), prefix / "bin" / "python")
    for name in ("python3", STDLIB.name):
        (prefix / "bin" / name).symlink_to("python")
    modules = [m for m in STDLIB.glob("lib-dynload/*.so") if not m.name.startswith(UNUSED_MODULES)]
    command = ["ldd", Path(sys.executable).resolve(), *modules]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    for name, path in dict(re.findall(r"(\S+) => (/.*) \(0x", listing)).items():
        if not HOST_LIBRARIES.match(os.path.basename(name)):
            shutil.copy(path, prefix / "lib" / os.path.basename(name))


def _copy_packages(target: Path, wheel: Path) -> None:
    """The wheel takes the place of the editable install, which points at the checkout."""
    patterns = ("enginebay", "enginebay-*", "__editable__*enginebay*")
    ours = {path.name for pattern in patterns for path in SITE_PACKAGES.glob(pattern)}
    _copy_tree(SITE_PACKAGES, target, ours)
    if outside := next(target.glob("__editable__*"), None):
        sys.exit(f"{outside.name} is an editable install, which cannot be packaged; reinstall it")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(target)


def _copy_programs(target: Path) -> None:
    """Tools that engines run, such as ninja. run.sh puts them, and our Python, on the PATH."""
    for program in Path(sys.prefix, "bin").iterdir():
        if program.is_dir() or program.name.startswith(("python", "activate", "deactivate")):
            continue
        with program.open("rb") as file:
            head = file.read(4096)
        if head.startswith(b"#!") and os.fsencode(sys.prefix) in head:
            body = program.read_bytes().partition(b"\n")[2]
            _write_program(target / program.name, b"#!/usr/bin/env python\n" + body)
        else:
            shutil.copy(program, target)
    _write_program(target / "enginebay", LAUNCHER.encode())


def _copy_tree(source: Path, target: Path, leave_out: set[str]) -> None:
    shutil.copytree(
        source,
        target,
        ignore=lambda folder, _: leave_out if Path(folder) == source else (),
        copy_function=_link_or_copy,
        ignore_dangling_symlinks=True,
    )


def _link_or_copy(source: str, target: str) -> None:
    """An environment is gigabytes, and uv shares these same files with its cache by hard links."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copy2(source, target)


def _write_program(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    path.chmod(0o755)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="==> %(message)s")
    built = bundle(sys.argv[1], Path(sys.argv[2]))
    log.info("Built %s. Next: local-ai backends install %s", built.name, built)
