"""Finds the models in LocalAI's models folder, by LocalAI's own rules."""

import os
from dataclasses import dataclass
from pathlib import Path

from ....common.errors import LoadError
from ..registration.names import engine_of
from .model_yaml import Definition, read_definitions


@dataclass(frozen=True, slots=True, kw_only=True)
class Listing:
    """One model, or one file that cannot be read."""

    name: str
    path: Path
    index: int = 0
    """Its place in the file, which may hold a list."""
    backend: str = ""
    model: str = ""
    alias: str = ""
    """The model that LocalAI runs in its place."""
    is_pending: bool = False
    """Whether LocalAI has yet to install it, or to download its files."""
    skipped: str = ""
    """Why LocalAI will never load it."""
    error: str = ""


def read_models_dir(folder: Path) -> list[Listing]:
    """In the order of the files' names. LocalAI reads no subfolder and no hidden file."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise LoadError(f"cannot read {folder}: {error.strerror}") from None
    return list_models(
        [
            path
            for path in paths
            if path.suffix.lower() in (".yaml", ".yml")
            and not (path.name.startswith(".") or path.is_dir())
        ]
    )


def find_definitions(folder: str, model: str) -> list[Definition]:
    """Those that give `model` to a backend whose name may be Enginebay's."""
    return [
        read_definitions(listing.path)[listing.index]
        for listing in (
            read_models_dir(Path(folder)) if os.access(folder, os.R_OK | os.X_OK) else ()
        )
        if listing.model == model and not listing.skipped
        if engine_of(listing.backend) or not listing.backend
    ]


def list_models(paths: list[Path]) -> list[Listing]:
    listings = [listing for path in paths for listing in _read_file(path)]
    winners = {listing.name: listing for listing in listings if not listing.error}
    return [
        listing
        if listing.error or (winner := winners[listing.name]) is listing
        else Listing(
            name=listing.name,
            path=listing.path,
            skipped=f"a later model in {winner.path.name} has the same name and replaces this "
            f"one, in {listing.path.name}",
        )
        for listing in listings
    ]


def _read_file(path: Path) -> list[Listing]:
    try:
        definitions = read_definitions(path)
        listings = [_describe(each, path, index) for index, each in enumerate(definitions)]
    except LoadError as error:
        return [Listing(name=path.name, path=path, error=str(error))]
    return listings or [Listing(name=path.name, path=path, skipped="the file is empty")]


def _describe(definition: Definition, path: Path, index: int) -> Listing:
    name, skipped = definition.text("name"), ""
    if definition.is_on("disabled"):
        skipped = "it is disabled"
    elif definition.gallery_entry and not definition.names_model():
        skipped = "it is a gallery's template, and names no model"
    return Listing(
        name=name or (f"{path.name}[{index}]" if index else path.name),
        path=path,
        index=index,
        backend=definition.text("backend"),
        model=definition.text("parameters.model"),
        alias=definition.text("alias"),
        is_pending=bool(definition.gallery_entry or definition.missing_downloads()),
        skipped=skipped,
    )
