"""A disposable cache on disk, for what a load would otherwise compute again.

An entry is one file, named by a digest of all that decides its content. It appears by a rename, so
a reader sees all of it or nothing, whoever else is writing and however a writer ends. Deleting an
entry never disturbs a process that has mapped it. If the folder cannot be used, nothing is cached.
"""

import contextlib
import fcntl
import hashlib
import logging
import mmap
import os
import shutil
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from .errors import LoadError

log = logging.getLogger(__name__)

FOLDER_VARIABLE = "ENGINEBAY_CACHE_DIR"
LIMIT_VARIABLE = "ENGINEBAY_CACHE_BYTES"
DEFAULT_LIMIT = 32 << 30
SUFFIX = ".enginebay"
"""Only files with this suffix are ever deleted, since the folder may hold a user's own."""


def cache_folder() -> Path:
    if given := os.environ.get(FOLDER_VARIABLE):
        return Path(given)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "enginebay")


def cache_key(kind: str, files: Iterable[Path], *settings: object) -> str:
    """A name that changes with any of the files or settings, and with the installed versions."""
    versions = [metadata.version(name) for name in ("enginebay", "transformers", "tokenizers")]
    stamps = [_stamp(path) for path in sorted(files)]
    return f"{kind}-{hashlib.sha256(repr((versions, stamps, settings)).encode()).hexdigest()[:32]}"


def read_entry(key: str) -> mmap.mmap | None:
    path = cache_folder() / f"{key}{SUFFIX}"
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by the time of last use.
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # An empty file cannot be mapped.
        return None


def write_entry(key: str, content: bytes | memoryview) -> None:
    folder, limit = cache_folder(), _limit()
    if len(content) > limit:
        return
    # Writers take turns, so one draft's name serves them all and a kill leaves at most one behind.
    draft = folder / f"draft{SUFFIX}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            draft.unlink(missing_ok=True)
            _evict(folder, limit - len(content))
            if 2 * len(content) > shutil.disk_usage(folder).free:
                raise OSError("the disk is nearly full")
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(folder / f"{key}{SUFFIX}")
    except OSError as error:
        log.info(
            "the next load will be as slow as this one, because %s cannot be written (%s); "
            "set %s to a folder that can",
            folder,
            error.strerror or error,
            FOLDER_VARIABLE,
        )


def _stamp(path: Path) -> tuple[str, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _limit() -> int:
    given = os.environ.get(LIMIT_VARIABLE, "").strip()
    if given and not given.isdecimal():
        raise LoadError(f"{LIMIT_VARIABLE} is {given!r}; give a number of bytes, or 0 for no cache")
    return int(given or DEFAULT_LIMIT)


def _evict(folder: Path, num_bytes: int) -> None:
    """Keep the most recently used entries that fit in `num_bytes`."""
    entries = [(path.stat(), path) for path in folder.glob(f"*{SUFFIX}")]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if status.st_size <= num_bytes:
            num_bytes -= status.st_size
        else:
            path.unlink(missing_ok=True)
