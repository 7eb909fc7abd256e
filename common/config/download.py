"""Fetches a model from the hub, or finds it in the hub's cache."""

import contextlib
import errno
import functools
import io
import logging
import os
import time
from collections.abc import Callable, Generator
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
from ..gguf.files import find_model, list_models, name_patterns
from .weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    missing_weights,
    named_weights,
    weight_files,
)

log = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", "*.spm")
# Repositories often hold their weights several times over. The first form found is enough.
WEIGHT_FORMS = (
    ("model*.safetensors", "*/model.safetensors", "*_Dense/pytorch_model.bin"),
    ("*.safetensors",),
    ("*.bin",),
)
OTHER_RUNTIMES = ("onnx/*", "openvino/*", "original/*", "metal/*", "coreml/*")
PROGRESS_INTERVAL = 5.0
MB = 1_000_000
PROBE_TIMEOUT = 5.0
DISK_ERRORS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)

_scratch_dir: Path | None = None


@contextlib.contextmanager
def leave_cache_alone(scratch_dir: Path) -> Generator[None]:
    """For a process that only checks models: read the hub's cache, but download to `scratch_dir`.

    Fetching a new revision's small files into the cache would hide the weights of the old one
    from a backend that runs offline. It is a mode of the whole process, since such a process must
    hold to it wherever a setting names a model.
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
    constants.HF_HUB_OFFLINE = True  # The library reads the variable only when it is imported.
    os.environ["HF_HUB_OFFLINE"] = "1"


def is_for_want_of_hub(error: BaseException | None) -> bool:
    """Whether an engine failed only because a file that it wanted is not in the hub's cache."""
    if error is None or isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled):
        return error is not None
    return is_for_want_of_hub(error.__cause__ or error.__context__)


@functools.cache
def explain_offline() -> str | None:
    """Why the hub is out of reach, or None.

    Only checks ask this. The hub's library waits minutes to find it out, anew for each model.
    """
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
    return _fetch(repo_id, functools.partial(_snapshot, repo_id, revision, weights))


def download_gguf(repo_id: str, revision: str | None, quantization: str, weights: bool) -> Path:
    """The repository's file of that type. It has no small files to check it by."""
    snapshot = functools.partial(_gguf_snapshot, repo_id, revision, quantization)
    if weights:
        return _fetch(repo_id, snapshot)
    try:
        return snapshot(offline=True)
    except (OSError, ValueError, LoadError):
        raise HubUnavailable(f"{repo_id}:{quantization} is not downloaded") from None


def _fetch(repo_id: str, snapshot: Callable[..., Path]) -> Path:
    try:
        return snapshot(offline=False)
    except Exception as error:  # The hub's errors and its HTTP library's share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = "check the name, the network and HF_TOKEN"
        kind = LoadError if _is_final(error) else HubUnavailable
        if _scratch_dir is None and isinstance(error, OSError) and error.errno in DISK_ERRORS:
            cause = f"the cache folder {constants.HF_HUB_CACHE} cannot be written: {error.strerror}"
            advice = "make it writable, or set HF_HOME or HF_HUB_CACHE to a folder that is"
    try:
        folder = snapshot(offline=True)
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


def _snapshot(repo_id: str, revision: str | None, weights: bool, *, offline: bool) -> Path:
    def fetch(*patterns: str) -> Path:
        return Path(
            snapshot_download(
                repo_id,
                revision=revision,
                cache_dir=None if offline else _scratch_dir,
                allow_patterns=[*SMALL_FILES, *patterns],
                ignore_patterns=list(OTHER_RUNTIMES),
                local_files_only=offline,
                tqdm_class=_LoggedProgress,
            )
        )

    folder = fetch()
    if not weights:
        return folder
    if (folder / ADAPTER_CONFIG).is_file():
        has_adapter = any((fetch(name) / name).is_file() for name in ADAPTER_WEIGHTS)
        if has_adapter and not (folder / "config.json").is_file():
            return folder
    forms = WEIGHT_FORMS
    if named_weights(folder):
        forms = [[str(path.relative_to(folder)) for path in weight_files(folder)]]
    for form in forms:
        if not missing_weights(folder := fetch(*form)):
            return folder
    raise LoadError(
        "it has no complete weights in safetensors or PyTorch format; for a GGUF file, add its "
        f"type, as in {repo_id}:Q4_K_M"
    )


def _gguf_snapshot(repo_id: str, revision: str | None, quantization: str, *, offline: bool) -> Path:
    patterns = name_patterns(quantization)
    folder = Path(
        snapshot_download(
            repo_id,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns="*mmproj*",
            local_files_only=offline,
            tqdm_class=_LoggedProgress,
        )
    )
    files = list_models(path for pattern in patterns for path in folder.rglob(pattern))
    if not files:
        raise LoadError(f"it has no GGUF file of the type {quantization}")
    return find_model(files, f"{repo_id}:{quantization}")


class _LoggedProgress(tqdm):
    """Progress as log lines, since LocalAI keeps a backend's output in a file."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        # The hub keeps one bar for the bytes on the wire and one for those written, and only their
        # labels differ. Should the label change, the log gets a second series of lines.
        self._is_shown = kwargs.get("unit") == "B" and kwargs.get("desc") != "Downloading bytes"
        self._logged_at, self._logged_mb = time.monotonic(), 0
        super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})  # pyright: ignore[reportUnknownMemberType]

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        is_due = time.monotonic() - self._logged_at >= PROGRESS_INTERVAL or self.n == self.total
        if self._is_shown and is_due and (done_mb := self.n // MB) > self._logged_mb:
            self._logged_at, self._logged_mb = time.monotonic(), done_mb
            log.info("downloading: %d of %d MB", done_mb, (self.total or self.n) // MB)
