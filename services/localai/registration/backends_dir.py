"""LocalAI's backends folder: adds our entries, and moves aside what would shadow them.

What is moved goes to `.enginebay/aside/N/`, one N for each run. That is on the same file system,
so a move is one rename, and LocalAI looks only one level down. Our own entries are likewise built
and taken apart in `.enginebay/work/`, so they appear and vanish whole. The folders are the whole
record: a run that was cut short at any step can be repeated or undone.
"""

import contextlib
import json
import logging
import os
import secrets
import shlex
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ....common.errors import LoadError
from . import moved_backend
from .names import is_cpu_build

log = logging.getLogger(__name__)

FORMAT = 1
MARKER = "enginebay.json"
RUN_FILE = "run.sh"
RPC_SERVER = "llama-cpp-rpc-server"
"""`local-ai p2p-worker` looks for this beside the run.sh of llama-cpp."""
BACKENDS_VARIABLE = "ENGINEBAY_BACKENDS_DIR"
STORE = ".enginebay"


class BackendsDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._store = path / STORE
        self._aside = self._store / "aside"
        self._work = self._store / "work"
        for marker in path.glob(f"*/{MARKER}"):
            _check_format(marker)

    def ours(self) -> list[Path]:
        return [entry for entry in self._folders() if (entry / MARKER).is_file()]

    def aside(self) -> list[Path]:
        return [entry for folder in self._generations() for entry in sorted(folder.iterdir())]

    def find_shadows(self, names: Collection[str]) -> list[Path]:
        """Others' entries that hold one of `names`, or that LocalAI would prefer to ours."""
        ours = self.ours()
        metadata = {entry: read_metadata(entry) for entry in self._folders() if entry not in ours}
        shadows = {entry for name in names if os.path.lexists(entry := self.path / name)}
        shadows -= set(ours)
        for entry, fields in metadata.items():
            is_meta_for_name = fields.get("meta_backend_for") and fields.get("name") in names
            if fields.get("alias") in names or is_meta_for_name:
                shadows.add(entry)
        # A meta entry would be left pointing at nothing.
        moved = {entry.name for entry in shadows}
        shadows |= {e for e, fields in metadata.items() if fields.get("meta_backend_for") in moved}
        return sorted(shadows)

    def find_stock(self, name: str) -> Path | None:
        """The folder of the backend that LocalAI would run for `name` if Enginebay were not here.

        A backend that is still in place comes first, then those set aside, newest first.
        """
        layers = [self._folders(), *(sorted(folder.iterdir()) for folder in self._generations())]
        in_place = {entry.name: entry for entry in layers[0]}
        for layer in layers:
            entries = {entry.name: entry for entry in layer}
            metadata = {folder: read_metadata(entry) for folder, entry in entries.items()}
            for candidate in _candidates(name, metadata):
                # A build with no alias stays in place when its meta entry is set aside.
                entry = entries.get(candidate) or in_place.get(candidate)
                if entry and _is_others_backend(entry):
                    return entry
        return None

    def move_aside(self, entries: Sequence[Path]) -> Path:
        numbers = [int(folder.name) for folder in self._generations()]
        generation = self._aside / str(max(numbers, default=0) + 1)
        generation.mkdir(parents=True)
        _write(self._store / MARKER, json.dumps({"format": FORMAT}), 0o644)
        for entry in entries:
            entry.rename(generation / entry.name)
        return generation

    def add(self, name: str, command: Sequence[str], tools: Path) -> None:
        """An entry that runs `command`. `tools` goes on the PATH."""
        script = (
            "#!/bin/sh\n"
            "# Written by `enginebay register`; `enginebay register --undo` removes it.\n"
            f'export PATH={shlex.quote(str(tools))}:"$PATH"\n'
            f'export {BACKENDS_VARIABLE}="${{{BACKENDS_VARIABLE}-$(dirname "$0")/..}}"\n'
            f'exec {shlex.join(command)} "$@"'
        )
        with self._building(name) as folder:
            _write(folder / RUN_FILE, script, 0o755)

    def link(self, name: str, target: Path) -> None:
        """Give our entry `name`, which may be new, a link to a file of another backend."""
        with self._building(name) as folder:
            (folder / target.name).unlink(missing_ok=True)
            (folder / target.name).symlink_to(Path("..", target.relative_to(self.path)))

    def find_stale(self) -> dict[str, str]:
        """Our entries whose program is gone, each with its path."""
        scripts = [entry / RUN_FILE for entry in self.ours()]
        programs = {
            script.parent.name: words[words.index("exec") + 1]
            for script in scripts
            if script.is_file() and not script.is_symlink()
            if "exec" in (words := shlex.split(os.fsdecode(script.read_bytes()), comments=True))
        }
        return {name: path for name, path in programs.items() if not shutil.which(path)}

    def remove(self, entry: Path) -> None:
        self._clear_work()
        self._work.mkdir(parents=True)
        entry.rename(self._work / entry.name)
        self._clear_work()

    def restore(self) -> tuple[list[Path], list[Path]]:
        """Move entries back, newest first. Returns those moved, and those whose name is taken."""
        self._clear_work()
        restored, kept = [], []
        for generation in self._generations():
            for entry in sorted(generation.iterdir()):
                if os.path.lexists(self.path / entry.name):
                    kept.append(entry)
                else:
                    moved_backend.revert(entry)
                    restored.append(entry.rename(self.path / entry.name))
            _remove_if_empty(generation)
        _remove_if_empty(self._aside)
        self._clear_work()
        return restored, kept

    @contextlib.contextmanager
    def _building(self, name: str) -> Iterator[Path]:
        """An entry is a real folder, since LocalAI skips a link."""
        entry = self.path / name
        self._clear_work()
        folder = entry if entry.exists() else self._work / name
        folder.mkdir(parents=True, exist_ok=True)
        _write(folder / MARKER, json.dumps({"format": FORMAT}), 0o644)
        yield folder
        folder.rename(entry)
        self._clear_work()

    def _clear_work(self) -> None:
        """Finish with the entries that this run, or one that was cut short, left in progress."""
        for folder in list(self._work.glob("*")):
            _remove_our_files(folder)
            if not _remove_if_empty(folder):  # A backend worked in it, so it may hold anything.
                kept = self.path / f"{folder.name}-leftover-{secrets.token_hex(4)}"
                folder.rename(kept)
                log.warning("%s held other files, which are now in %s", folder.name, kept)
        _remove_if_empty(self._work)
        if not self._aside.exists():
            _remove_our_files(self._store)
            _remove_if_empty(self._store)

    def _folders(self) -> list[Path]:
        """What LocalAI scans."""
        entries = sorted(self.path.iterdir()) if self.path.exists() else []
        return [e for e in entries if e.is_dir() and not e.is_symlink() and e != self._store]

    def _generations(self) -> list[Path]:
        folders = [folder for folder in self._aside.glob("*") if folder.name.isdecimal()]
        return sorted(folders, key=lambda folder: -int(folder.name))


def find_backends_dir() -> Path | None:
    """The backends folder that LocalAI started this process from, if it did."""
    if (given := os.environ.get(BACKENDS_VARIABLE)) is not None:
        return Path(given).resolve() if given else None
    # LocalAI runs each backend in its own folder.
    here = Path.cwd()
    is_entry = (here / MARKER).is_file() or (here / "metadata.json").is_file()
    if is_entry and (here / RUN_FILE).is_file():
        return here.parent
    given = os.environ.get("LOCALAI_BACKENDS_PATH")
    return Path(given).resolve() if given else None


def is_set_aside(entry: Path) -> bool:
    return entry.parent.parent.match(f"{STORE}/aside")


def _is_others_backend(entry: Path) -> bool:
    """Our entries and our packages can hold a stock name too."""
    is_ours = (entry / MARKER).exists() or any(entry.glob(".venvs/*/bin/enginebay"))
    return (entry / RUN_FILE).is_file() and not is_ours


def _candidates(name: str, metadata: dict[str, dict[str, str]]) -> list[str]:
    """The folders that answer to `name`, in LocalAI's order: by alias, by meta entry, by name."""
    targets = [
        fields["meta_backend_for"]
        for fields in metadata.values()
        if fields.get("name") == name and "meta_backend_for" in fields
    ]
    aliased = [folder for folder, fields in metadata.items() if fields.get("alias") == name]
    # LocalAI picks among aliases by its hardware, as it did when it chose the meta entry's target.
    aliased.sort(key=lambda folder: (folder not in targets, is_cpu_build(folder)))
    return [*aliased, *targets, *([name] if name in metadata else [])]


def _check_format(marker: Path) -> None:
    version = _read_object(marker).get("format")
    if version != FORMAT:
        raise LoadError(
            f"{marker} has format {version}, and this release of Enginebay knows format {FORMAT}; "
            "undo it with the release that wrote it"
        )


def read_metadata(entry: Path) -> dict[str, str]:
    path = entry / "metadata.json"
    fields = _read_object(path) if path.is_file() else {}
    return {key: value for key, value in fields.items() if isinstance(value, str)}


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(errors="replace")))
    except (ValueError, TypeError):
        raise LoadError(f"{path} is not a JSON object; repair or remove it") from None


def _write(path: Path, text: str, mode: int) -> None:
    """All at once, since LocalAI may be running the old file."""
    draft = _draft_of(path)
    draft.write_bytes(os.fsencode(text + "\n"))
    draft.chmod(mode)
    draft.replace(path)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")


def _remove_our_files(folder: Path) -> None:
    for path in (folder / RUN_FILE, folder / RPC_SERVER, folder / MARKER):
        path.unlink(missing_ok=True)
        _draft_of(path).unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> bool:
    is_empty = folder.is_dir() and not any(folder.iterdir())
    if is_empty:
        folder.rmdir()
    return is_empty
