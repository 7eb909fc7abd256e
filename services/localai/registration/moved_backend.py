"""Lets a stock backend run from where `register` set it aside, and takes back what that changed."""

import contextlib
import os
import shutil
from pathlib import Path

# A stock run.sh writes its present path into this file at every start.
VENV_CONFIG = "venv/pyvenv.cfg"
SAVED_VENV_CONFIG = "venv/pyvenv.cfg.enginebay"
# A backend that was built from source looks for LocalAI's helpers beside its folder.
HELPERS = "common"
HELPERS_LEFT_BEHIND = Path("../../../..", HELPERS)


def prepare(entry: Path) -> None:
    """Safe to repeat, and to run in two processes at once."""
    # With no venv, or no right to write, run.sh cannot change the file either.
    with contextlib.suppress(OSError):
        draft = entry / f"{SAVED_VENV_CONFIG}.{os.getpid()}"
        shutil.copy2(entry / VENV_CONFIG, draft)
        if (entry / SAVED_VENV_CONFIG).exists():  # Then the draft may already hold the new path.
            draft.unlink()
        else:
            draft.replace(entry / SAVED_VENV_CONFIG)
    if (entry / HELPERS_LEFT_BEHIND).is_dir():
        with contextlib.suppress(OSError):  # A packaged backend has helpers of its own.
            (entry / HELPERS).symlink_to(HELPERS_LEFT_BEHIND)


def revert(entry: Path) -> None:
    if (saved := entry / SAVED_VENV_CONFIG).is_file():
        saved.replace(entry / VENV_CONFIG)
    if (link := entry / HELPERS).is_symlink() and link.readlink() == HELPERS_LEFT_BEHIND:
        link.unlink()
