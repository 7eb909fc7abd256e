"""Fetches a model from the hub, or finds it in the hub's cache."""

import contextlib
import errno
import functools
import io
import json
import logging
import os
import tempfile
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_session,
    snapshot_download,  # pyright: ignore[reportUnknownVariableType]
)
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm.auto import tqdm

from ..errors import HubUnavailable, LoadError

log = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", "*.spm")
# Repositories often hold their weights several times over. The first form found is enough.
WEIGHT_FORMS = (("model*.safetensors", "*/model.safetensors"), ("*.safetensors",), ("*.bin",))
OTHER_RUNTIMES = ("onnx/*", "openvino/*", "original/*", "metal/*", "coreml/*")
PROGRESS_INTERVAL = 5.0
MB = 1_000_000
PROBE_TIMEOUT = 5.0

_scratch_dir: Path | None = None


@contextlib.contextmanager
def leave_cache_alone(scratch_dir: Path) -> Generator[None]:
    """For a process that only checks models: read the hub's cache, but download to `scratch_dir`.

    Fetching a new revision's small files into the cache would hide the weights of the old one
    from a backend that runs offline.
    """
    global _scratch_dir
    # A lock that tqdm makes on demand is lost when downloads overlap.
    _LoggedProgress.get_lock()  # pyright: ignore[reportUnknownMemberType]
    _scratch_dir = scratch_dir
    try:
        yield
    finally:
        _scratch_dir = None


def go_offline() -> None:
    """Stop every library in this process, and in its children, from fetching anything."""
    constants.HF_HUB_OFFLINE = True
    os.environ["HF_HUB_OFFLINE"] = "1"


def is_for_want_of_hub(error: BaseException | None) -> bool:
    """Whether an engine failed only because a file that it wanted is not in the hub's cache."""
    if error is None or isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled):
        return error is not None
    return is_for_want_of_hub(error.__cause__ or error.__context__)


@functools.cache
def explain_offline() -> str | None:
    """Why the hub is out of reach, or None. Its library would wait minutes to find that out."""
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    try:
        get_session().head(constants.ENDPOINT, timeout=PROBE_TIMEOUT)
    except Exception as error:
        return f"{constants.ENDPOINT} does not answer ({error})"
    return None


def download(repo_id: str, revision: str | None, weights: bool) -> Path:
    if _scratch_dir is not None:
        with contextlib.suppress(OSError, ValueError):
            folder = _snapshot(repo_id, revision, weights, offline=True)
            if (folder / "config.json").is_file() and any(folder.glob("*token*")):
                return folder
        if cause := explain_offline():
            raise HubUnavailable(f"{repo_id} is not downloaded, and {cause}")
    try:
        return _snapshot(repo_id, revision, weights, offline=False)
    except Exception as error:  # The hub's errors and its HTTP library's share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = "check the name, the network and HF_TOKEN"
        kind = LoadError if _is_final(error) else HubUnavailable
        if _scratch_dir is None and (problem := _cache_problem(error)):
            cause = f"the cache folder {constants.HF_HUB_CACHE} cannot be written: {problem}"
            advice = "make it writable, or set HF_HOME or HF_HUB_CACHE to a folder that is"
    try:
        folder = _snapshot(repo_id, revision, weights, offline=True)
    except (OSError, ValueError, LoadError):
        raise kind(
            f"model {repo_id!r} is not a local folder and could not be fetched from the hub "
            f"({cause}); {advice}"
        ) from None
    log.warning("using the cached copy of %s, as the hub did not serve it (%s)", repo_id, cause)
    return folder


def _is_final(error: Exception) -> bool:
    """Whether the hub has no such model. A gated one may open to LocalAI's own token."""
    is_absent = isinstance(error, RepositoryNotFoundError | RevisionNotFoundError | LoadError)
    return is_absent and not isinstance(error, GatedRepoError)


def _cache_problem(error: Exception) -> str | None:
    """Why a download could not be saved. The hub's library reports some causes as other errors."""
    local = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)
    if isinstance(error, OSError) and error.errno in local:
        return error.strerror
    try:
        Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=constants.HF_HUB_CACHE).close()
    except OSError as failure:
        return failure.strerror
    return None


def _snapshot(repo_id: str, revision: str | None, weights: bool, *, offline: bool) -> Path:
    for form in WEIGHT_FORMS if weights else [()]:
        folder = Path(
            snapshot_download(
                repo_id,
                revision=revision,
                cache_dir=None if offline else _scratch_dir,
                allow_patterns=[*SMALL_FILES, *form],
                ignore_patterns=list(OTHER_RUNTIMES),
                local_files_only=offline,
                tqdm_class=_LoggedProgress,
            )
        )
        if not weights or _has_weights(folder, form):
            return folder
    raise LoadError("it has no complete weights in safetensors or PyTorch format")


def _has_weights(folder: Path, patterns: Sequence[str]) -> bool:
    index = next(folder.glob(f"{patterns[0]}.index.json"), None)
    if index is None:
        return any(folder.glob(patterns[0]))
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return all((folder / shard).exists() for shard in shards)


class _LoggedProgress(tqdm):
    """Progress as log lines, since LocalAI keeps a backend's output in a file."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        # The hub keeps one bar for the bytes on the wire, and one for those written.
        self._is_shown = kwargs.get("unit") == "B" and kwargs.get("desc") != "Downloading bytes"
        self._logged_at, self._logged_mb = time.monotonic(), 0
        super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})  # pyright: ignore[reportUnknownMemberType]

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        is_due = time.monotonic() - self._logged_at >= PROGRESS_INTERVAL or self.n == self.total
        if self._is_shown and is_due and (done_mb := self.n // MB) > self._logged_mb:
            self._logged_at, self._logged_mb = time.monotonic(), done_mb
            log.info("downloading: %d of %d MB", done_mb, (self.total or self.n) // MB)
