"""`enginebay register`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from ...common.errors import LoadError
from ..localai.backends_dir import BackendsDir
from ..localai.models_dir import read_models_dir
from .arguments import fail
from .installs import find_installs, find_root
from .survey import find_sibling, show_survey, survey
from .takeover import Takeover, plan_takeover

UNCHANGED = "Nothing was changed."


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
    models: Annotated[
        Path | None,
        typer.Option(
            "--models",
            "--config",
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="LocalAI's --models-path, if it is not beside the backends folder.",
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Change nothing, and exit with 1 if a model would fail."),
    ] = False,
    check: Annotated[
        bool, typer.Option("--check/--no-check", help="Say what will become of each model.")
    ] = True,
) -> None:
    """Make the installed engines visible to LocalAI, and say what that means for its models."""
    logging.basicConfig(format="enginebay: %(message)s")
    if undo and replace_stock:
        fail("--undo takes back --replace-stock too; give one of them")
    try:
        backends = BackendsDir(backends_dir.resolve())
        if undo:
            _undo(backends, dry_run)
            return
        plan = _plan(backends, replace_stock)
        models = models or find_sibling(backends_dir, "models")
        will_fail = check and _check_models(models, plan)
        _register(backends, plan, dry_run, replace_stock)
    except LoadError as error:
        fail(str(error))
    except OSError as error:
        fail(f"cannot change {error.filename}: {error.strerror}; fix that and run this again")
    if will_fail and dry_run:
        sys.exit(1)
    if will_fail:
        typer.echo("Some models will fail, as listed above; --undo takes all this back.")


def _plan(backends: BackendsDir, replace_stock: bool) -> Takeover:
    installs = find_installs()
    if not installs:
        fail("no engine is installed; run ./install.sh, or install enginebay[transformers]")
    root = find_root() or next(iter(installs.values())).environment
    plan = plan_takeover(backends, installs, root, stock=replace_stock)
    if plan.shadows and not replace_stock:
        listed = ", ".join(entry.name for entry in plan.shadows)
        fail(f"{listed} in {backends.path} would be in the way; --replace-stock moves it aside")
    return plan


def _check_models(folder: Path | None, plan: Takeover) -> bool:
    """Whether any model will fail. A folder that cannot be read never stops the registration."""
    try:
        if folder is None:
            raise LoadError("there is no models folder beside this one; --models names it")
        return show_survey(folder, survey(read_models_dir(folder), plan))
    except (LoadError, OSError) as error:
        typer.echo(f"checked no models: {error}")
        return False


def _register(backends: BackendsDir, plan: Takeover, dry_run: bool, replace_stock: bool) -> None:
    for name in sorted(plan.kept):
        typer.echo(f"kept {name}, which holds this installation")
    if listed := ", ".join(entry.name for entry in plan.shadows):
        if dry_run:
            typer.echo(f"would move {listed} aside")
        else:
            typer.echo(f"moved {listed} to {backends.move_aside(plan.shadows)}")
    for name, install in plan.entries.items():
        if not dry_run:
            backends.add(name, install.command, install.environment / "bin")
        verb = "would register" if dry_run else "registered"
        typer.echo(f"{verb} {name}: {install.engine} {install.version or '(your own build)'}")
    for name, reason in plan.left.items() if replace_stock else ():
        typer.echo(f"left the name {name} alone, as {reason}")
    typer.echo(UNCHANGED if dry_run else "Restart LocalAI, which reads this folder when it starts.")


def _undo(backends: BackendsDir, dry_run: bool) -> None:
    if not backends.path.is_dir():
        fail(f"there is no folder {backends.path}")
    ours = backends.ours()
    if dry_run:
        for verb, entries in (("remove", ours), ("restore", backends.aside())):
            for entry in entries:
                typer.echo(f"would {verb} {entry.name}")
        typer.echo(UNCHANGED)
        return
    for entry in ours:
        backends.remove(entry)
        typer.echo(f"removed {entry.name}")
    restored, kept = backends.restore()
    for entry in restored:
        typer.echo(f"restored {entry.name}")
    for entry in kept:
        typer.echo(f"kept {entry}, as a newer {entry.name} has taken its place")
    typer.echo("Restart LocalAI." if ours or restored else "Nothing is registered here.")
