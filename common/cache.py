"""A disposable cache on disk, for what a load would otherwise compute again.

An entry is one file, named by a digest of all that decides its content, and ending in a checksum.
It appears by a rename, so a reader sees all of it or nothing, whoever else is writing and however a
writer ends. Only its owner can read it, since the checkpoint may be private. Deleting an entry
never disturbs a process that has mapped it. If the folder cannot be used, nothing is cached.

Write only what the key decides: an error that may pass, such as a failed read, is no entry.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import mmap
import os
import shutil
import stat
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

import xxhash
from platformdirs import user_cache_path

from .errors import LoadError

log = logging.getLogger(__name__)

FOLDER_VARIABLE = "ENGINEBAY_CACHE_DIR"
LIMIT_VARIABLE = "ENGINEBAY_CACHE_BYTES"
DEFAULT_LIMIT = 32 << 30
SUFFIX = ".enginebay"
"""Only files with this suffix are ever deleted, since the folder may hold a user's own."""
CHECKSUM_BYTES = 16
PRIVATE = 0o600


def cache_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or user_cache_path("enginebay"))


def cache_key(kind: str, files: Iterable[Path], *settings: object) -> str:
    """A name that changes with any of the files or settings, and with the installed versions."""
    inputs = (_versions(), [_stamp(path) for path in sorted(files)], settings)
    return f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"


def read_entry(key: str) -> mmap.mmap | None:
    """The content, mapped, or None if it is absent or damaged. The check releases the GIL."""
    path = cache_folder() / f"{key}{SUFFIX}"
    try:
        with path.open("rb") as file:
            file.seek(size := os.fstat(file.fileno()).st_size - CHECKSUM_BYTES)
            content = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            checksum = file.read()
    except (OSError, ValueError):
        return None
    if _checksum(key, content) != checksum:
        log.warning("%s is damaged, so its content is computed again", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by the time of last use.
    return content


def write_entry(key: str, content: bytes | memoryview) -> None:
    folder, limit = cache_folder(), _limit()
    size = memoryview(content).nbytes + CHECKSUM_BYTES
    if size > limit:
        return
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with _open_private(folder / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _make_room(folder, lock, size, limit)
            _publish(folder / f"{key}{SUFFIX}", content, _checksum(key, content))
    except OSError as error:
        _report_unwritable(folder, error.strerror or str(error))


@functools.cache
def _versions() -> list[str]:
    return [metadata.version(name) for name in ("enginebay", "transformers", "tokenizers")]


def _stamp(path: Path) -> tuple[object, ...]:
    """Any tool can set a file's mtime, as reproducible builds do, but none can set its ctime."""
    try:
        status = path.stat()
        stamp = (os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        # A filesystem image, such as SquashFS, has the whole second that its builder chose.
        if status.st_ctime_ns % 10**9 == 0 and stat.S_ISREG(status.st_mode):
            return (*stamp, _hash_file(path, stamp))
        return stamp
    except OSError as error:
        return str(path), error.errno


@functools.cache
def _hash_file(path: Path, stamp: object) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()  # pyright: ignore[reportArgumentType]


def _checksum(key: str, content: bytes | memoryview | mmap.mmap) -> bytes:
    return xxhash.xxh3_128_digest(content, seed=xxhash.xxh3_64_intdigest(key.encode()))


def _limit() -> int:
    given = os.environ.get(LIMIT_VARIABLE, "").strip()
    if given and not given.isdecimal():
        raise LoadError(f"{LIMIT_VARIABLE} is {given!r}; give a number of bytes, or 0 for no cache")
    return int(given or DEFAULT_LIMIT)


def _open_private(path: Path) -> BinaryIO:
    return open(os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE), "r+b")


def _make_room(folder: Path, lock: BinaryIO, size: int, limit: int) -> None:
    """The lock file holds an upper bound on the bytes in use, so most writes need no scan."""
    used = int.from_bytes(lock.read()) or limit
    if used + size > limit:
        used = _evict(folder, limit - max(size, limit // 10))
    if 2 * size > shutil.disk_usage(folder).free:
        raise OSError("the disk is nearly full")
    lock.seek(0)
    lock.truncate()
    lock.write((used + size).to_bytes(8))
    lock.flush()


def _evict(folder: Path, room: int) -> int:
    """Keep the most recently used entries that fit in `room` bytes, and return their size."""
    entries = [(path.stat(), path) for path in folder.glob(f"*{SUFFIX}")]
    used = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if used + status.st_size > room:
            path.unlink(missing_ok=True)
            continue
        used += status.st_size
        with contextlib.suppress(OSError):  # A copy, or an older version, may have left it open.
            path.chmod(PRIVATE)
    return used


def _publish(path: Path, content: bytes | memoryview, checksum: bytes) -> None:
    """There is no fsync, since the checksum finds an entry that a power cut has torn."""
    # Writers take turns, so one draft's name serves them all, and the next clears a killed one's.
    draft = path.with_name(f"draft{SUFFIX}")
    draft.unlink(missing_ok=True)
    try:
        with _open_private(draft) as file:
            file.writelines([content, checksum])
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache  # Once, and not for each of a model's entries.
def _report_unwritable(folder: Path, cause: str) -> None:
    log.info(
        "the next load will be as slow as this one, because %s cannot be written (%s); "
        "set %s to a folder that can",
        *(folder, cause, FOLDER_VARIABLE),
    )
