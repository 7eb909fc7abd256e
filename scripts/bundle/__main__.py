"""The steps of a build, in order."""

import argparse
import compileall
import logging
import shutil
import sys
import warnings
from pathlib import Path
from py_compile import PycInvalidationMode

from . import BundleError, check, distributions, interpreter, no_gpu
from .variants import VARIANTS, choose_variant, find_torch_build

log = logging.getLogger("package")

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_ENGINE = "engine=${ENGINEBAY_ENGINE:-transformers}"
LAUNCHER = """#!/bin/sh
prefix=$(CDPATH='' cd -P "$(dirname "$0")/.." && pwd)
export PYTHONNOUSERSITE=1
unset PYTHONHOME PYTHONPATH PYTHONPYCACHEPREFIX
exec "$prefix/bin/python" -P -m enginebay.services.cli "$@"
"""


def bundle(engine: str, variant: str, wheel: Path, draft: Path) -> None:
    prefix = draft / ".venvs" / engine
    is_cpu_only = engine == "transformers" and variant == "cpu"
    log.info("Copying Python and the libraries, for the %s variant", variant)
    site_packages = interpreter.copy(prefix)
    distributions.copy(prefix, site_packages, engine, wheel, without_gpu=is_cpu_only)
    if is_cpu_only:
        no_gpu.remove_gpu_code(site_packages)
    interpreter.relocate(prefix)
    _add_own_files(draft, engine, variant)
    log.info("Compiling bytecode")
    _compile(prefix / "lib", draft)

    log.info("Checking the result")
    check.check_paths(draft, site_packages)
    if is_cpu_only:
        check.check_libraries(draft)
    check.check_runs(prefix, engine)


def _add_own_files(draft: Path, engine: str, variant: str) -> None:
    prefix = draft / ".venvs" / engine
    before, found, after = (ROOT / "run.sh").read_text().partition(DEFAULT_ENGINE)
    if not found:
        raise BundleError(f"run.sh no longer has the line {DEFAULT_ENGINE}; update {__file__}")
    programs = {
        draft / "run.sh": f"{before}engine={engine}{after}",
        prefix / "bin" / "enginebay": LAUNCHER,
    }
    for path, text in programs.items():
        path.write_text(text)
        path.chmod(0o755)
    (prefix / "variant").write_text(f"{variant}\n")
    shutil.copy(ROOT / "LICENSE", draft)
    for name in ("enginebay.env", "test-build"):
        if (path := Path(sys.prefix, name)).exists():
            shutil.copy(path, prefix)


def _compile(folder: Path, draft: Path) -> None:
    """Ordinary bytecode is tied to its source's mtime, which a copy changes. This kind is not.

    Failures are ignored, since libraries ship templates and samples that are not valid Python.
    """
    with warnings.catch_warnings(action="ignore"):
        compileall.compile_dir(
            folder,
            quiet=2,
            workers=0,
            invalidation_mode=PycInvalidationMode.UNCHECKED_HASH,
            stripdir=str(draft),
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bundle")
    parser.add_argument("engine")
    parser.add_argument("wheel", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variant", choices=VARIANTS)
    parser.add_argument("--has-gpu", action="store_true", help="this machine has a GPU")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="==> %(message)s")

    folder = args.folder.resolve()
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        variant = choose_variant(args.engine, args.variant, find_torch_build(), args.has_gpu)
        bundle(args.engine, variant, args.wheel, draft)
        log.info("Built %s: %s, %s", folder, variant, check.describe(draft))
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    except BundleError as error:
        sys.exit(f"package.sh: {error}")
    finally:
        shutil.rmtree(draft, ignore_errors=True)


if __name__ == "__main__":
    main()
