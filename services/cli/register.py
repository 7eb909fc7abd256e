"""`enginebay register`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from ...common.errors import LoadError
from ..localai.backend_names import STOCK_ENGINES, own_name
from ..localai.backends_dir import BackendsDir
from .arguments import fail
from .installs import Install, find_installs, find_root


def register(
    backends_dir: Annotated[
        Path, typer.Argument(file_okay=False, help="LocalAI's --backends-path.")
    ],
    replace_stock: Annotated[
        bool,
        typer.Option(
            "--replace-stock",
            help="Also take the names transformers, vllm and sglang, for the engines installed.",
        ),
    ] = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="Remove our entries and restore what was moved aside.")
    ] = False,
) -> None:
    """Make the installed engines visible to LocalAI."""
    logging.basicConfig(format="enginebay: %(message)s")
    if undo and replace_stock:
        fail("--undo takes back --replace-stock too; give one of them")
    try:
        backends = BackendsDir(backends_dir.resolve())
        if undo:
            _undo(backends)
        else:
            _register(backends, replace_stock)
    except LoadError as error:
        fail(str(error))
    except OSError as error:
        fail(f"cannot change {error.filename}: {error.strerror}; fix that and run this again")


def _register(backends: BackendsDir, replace_stock: bool) -> None:
    installs = find_installs()
    if not installs:
        fail("no engine is installed; run ./install.sh, or install enginebay[transformers]")
    names = _choose_names(installs, replace_stock)
    # `local-ai backends install` may have put this very installation in the folder.
    root = (find_root() or next(iter(installs.values())).environment).resolve()
    home = next((path for path in (root, *root.parents) if path.parent == backends.path), None)
    if home and names.pop(home.name, None):
        typer.echo(f"kept {home.name}, which holds this installation")

    if shadows := [entry for entry in backends.find_shadows(names) if entry != home]:
        listed = ", ".join(entry.name for entry in shadows)
        if not replace_stock:
            fail(f"{listed} in {backends.path} would be in the way; --replace-stock moves it aside")
        typer.echo(f"moved {listed} to {backends.move_aside(shadows)}")
    for name, install in names.items():
        backends.add(name, install.command, install.environment / "bin")
        typer.echo(f"registered {name}: {install.engine} {install.version or '(your own build)'}")
    for engine in STOCK_ENGINES if replace_stock else ():
        if engine not in installs:
            typer.echo(f"left the name {engine} alone, as that engine is not installed")
    typer.echo("Restart LocalAI, which reads this folder when it starts.")


def _choose_names(installs: dict[str, Install], replace_stock: bool) -> dict[str, Install]:
    names = {own_name(engine): install for engine, install in installs.items()}
    if replace_stock:
        names |= {engine: installs[engine] for engine in STOCK_ENGINES if engine in installs}
    return names


def _undo(backends: BackendsDir) -> None:
    if not backends.path.is_dir():
        fail(f"there is no folder {backends.path}")
    ours = backends.ours()
    for entry in ours:
        backends.remove(entry)
        typer.echo(f"removed {entry.name}")
    restored, kept = backends.restore()
    for entry in restored:
        typer.echo(f"restored {entry.name}")
    for entry in kept:
        typer.echo(f"kept {entry}, as a newer {entry.name} has taken its place")
    typer.echo("Restart LocalAI." if ours or restored else "Nothing is registered here.")
