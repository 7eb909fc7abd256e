"""The state of a model's files when it was loaded, to tell whether they are still the same.

A file can change in two ways. One that is replaced (by a rename, a deletion or a moved link) harms
only what opens it again. Weights that are overwritten in place also change under whatever has
mapped them.
"""

import contextlib
import glob
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .schema import ModelConfig
from .weight_files import weight_files

WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
# A model's folder may also hold logs and notes, which are free to change.
MODEL_FILE = re.compile(
    r".*\.(json|jinja|py|model|model\.v\d+|tiktoken|spm|codes)|.*vocab.*|merges\.txt"
)
GGUF_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


class Stamp(NamedTuple):
    inode: int
    size: int
    mtime: int
    ctime: int
    """Unlike the mtime, no tool can set it back."""

    @classmethod
    def of(cls, file: Path | int) -> "Stamp | None":
        try:
            status = os.stat(file)
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Revision:
    def __init__(self, config: ModelConfig) -> None:
        names = [config.checkpoint.path, config.tokenizer_path, config.settings.draft_model]
        names += [adapter.path for adapter in config.adapters]
        names.append(config.checkpoint.projector and config.checkpoint.projector.path)
        self._roots = {Path(name) for name in names if name}
        self._roots.update(weight_files(Path(config.checkpoint.path)))  # They may lie anywhere.
        self.stamps = self.scan()
        self._weights: dict[Path, int] = {}
        """Descriptors, which follow a file when its name goes to another."""
        self.close = weakref.finalize(self, _close, self._weights)
        for path in self.stamps:
            if path.suffix in WEIGHT_SUFFIXES or path in self._roots:
                with contextlib.suppress(OSError):  # If the load needs it, the load will say so.
                    self._weights[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def scan(self) -> dict[Path, Stamp]:
        """The files as they are now."""
        paths = (path for root in self._roots for path in _list_files(root))
        return {path: stamp for path in paths if (stamp := Stamp.of(path))}

    def find_changed(self) -> Path | None:
        """A file that is new, gone or different, so that reading it now would give a mix."""
        paths = {path for path, _ in self.scan().items() ^ self.stamps.items()}
        # A snapshot in the hub's cache is one commit, so what another download adds belongs to it.
        return min((p for p in paths if p in self.stamps or not _is_from_hub(p)), default=None)

    def find_overwritten(self) -> Path | None:
        """A file of weights that was written to. It is quick enough to ask at every step."""
        for path, descriptor in self._weights.items():
            then, now = self.stamps[path], Stamp.of(descriptor)
            if now is None or now == then:
                continue
            # Losing its name moves a file's ctime too, so that counts only while it has the name.
            if (now.size, now.mtime) != (then.size, then.mtime) or Stamp.of(path) == now:
                return path
        return None


def _list_files(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        yield from root.parent.glob(GGUF_PART.sub("-?????", glob.escape(root.name)))
        return
    # A trainer goes on saving to checkpoint-N beside a model that is served.
    folders = [path for path in root.glob("[!.]*/") if not path.name.startswith("checkpoint-")]
    for path in (path for folder in (root, *folders) for path in folder.glob("[!.]*")):
        if path.suffix in WEIGHT_SUFFIXES or MODEL_FILE.fullmatch(path.name):
            yield path


def _is_from_hub(path: Path) -> bool:
    return path.is_symlink() and "snapshots" in path.parts


def _close(descriptors: dict[Path, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
