"""The steps of a build, in order."""

import argparse
import compileall
import logging
import shutil
import sys
import warnings
from pathlib import Path
from py_compile import PycInvalidationMode

from . import BundleError, check, distributions, interpreter
from .variants import VARIANTS, choose_variant, find_torch_build

log = logging.getLogger("package")

ROOT = Path(__file__).resolve().parents[2]
LAUNCHER = """#!/bin/sh
prefix=$(CDPATH='' cd -P "$(dirname "$0")/.." && pwd)
export PYTHONNOUSERSITE=1
unset PYTHONHOME PYTHONPATH PYTHONPYCACHEPREFIX
exec "$prefix/bin/python" -P -m enginebay.services.cli "$@"
"""


def bundle(engine: str, variant: str, wheel: Path, draft: Path) -> None:
    prefix = draft / ".venvs" / engine
    log.info("Copying Python and the libraries, for the %s variant", variant)
    site_packages = interpreter.copy(prefix)
    distributions.copy(prefix, site_packages, engine, variant, wheel)
    interpreter.relocate(prefix)
    _add_own_files(draft, engine, variant)
    log.info("Compiling bytecode")
    _compile(prefix / "lib", draft)

    log.info("Checking the result")
    check.check_paths(draft, site_packages)
    if variant == "gguf":
        check.check_stands_alone(draft)
    check.check_runs(prefix, runs_torch=engine == "transformers" and variant != "gguf")


def _add_own_files(draft: Path, engine: str, variant: str) -> None:
    prefix = draft / ".venvs" / engine
    (prefix / "bin" / "enginebay").write_text(LAUNCHER)
    (prefix / "bin" / "enginebay").chmod(0o755)
    (prefix / "variant").write_text(f"{variant}\n")
    (draft / ".venvs" / "default").write_text(f"{engine}\n")
    for name in ("run.sh", "LICENSE"):
        shutil.copy(ROOT / name, draft)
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
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="==> %(message)s")

    folder = args.folder.resolve()
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        variant = choose_variant(args.variant, find_torch_build())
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
