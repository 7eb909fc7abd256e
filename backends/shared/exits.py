"""How the processes of an engine end."""

import contextlib
import os
import sys
from multiprocessing import resource_tracker
from pathlib import Path
from typing import NoReturn

import psutil

LAST_WORDS = "last-words"
"""The file in the scratch folder from which the supervisor takes the cause of an exit."""


def exit_because(scratch_dir: str, cause: str) -> NoReturn:
    """End the engine's process from any thread, with `cause` as the description of its exit."""
    with contextlib.suppress(OSError), Path(scratch_dir, LAST_WORDS).open("x") as file:
        file.write(cause)
    os._exit(1)


def start_tracker_outside() -> None:
    """Python's resource tracker frees the shared memory that ranks leave, and then exits. Started
    outside the engine's process group, it survives the SIGKILL that ends them."""
    if (group := os.getpgrp()) != os.getpid():
        os.setpgid(0, 0)
        sys.warnoptions.append("ignore")  # It inherits this, and would call its job a leak.
        resource_tracker.ensure_running()
        sys.warnoptions.pop()
        os.setpgid(0, group)


def is_alive(process: psutil.Process) -> bool:
    try:
        # A zombie whose other threads are still exiting has not returned its memory yet.
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_zombie
    except psutil.NoSuchProcess:
        return False
