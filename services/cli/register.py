"""`enginebay register`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from ...common.errors import LoadError
from ..doctor.printing import print_models
from ..doctor.routing import check_models
from ..localai.config.models_dir import read_models_dir
from ..localai.registration.backends_dir import BackendsDir
from ..localai.registration.installs import find_installs, find_root
from ..localai.registration.names import LLAMA_CPP, STOCK_ENGINES
from ..localai.registration.takeover import Takeover, link_llama_cpp, plan_takeover
from .arguments import fail, find_sibling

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
    replace_llama_cpp: Annotated[
        bool,
        typer.Option("--replace-llama-cpp", help="Also take the name llama-cpp, for GGUF files."),
    ] = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="Remove our entries and restore what was moved aside.")
    ] = False,
    models: Annotated[
        Path | None,
        typer.Option(
            "--models",
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="LocalAI's --models-path, if it is not beside the backends folder.",
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Change nothing, and exit with 1 if a model has a problem."),
    ] = False,
    check: Annotated[
        bool, typer.Option("--check/--no-check", help="Say what will become of each model.")
    ] = True,
) -> None:
    """Make the installed engines visible to LocalAI, and say what that means for its models."""
    logging.basicConfig(format="enginebay: %(message)s")
    names = [*(STOCK_ENGINES if replace_stock else ()), *([LLAMA_CPP] if replace_llama_cpp else ())]
    if undo and names:
        fail("--undo takes back --replace-stock and --replace-llama-cpp too; give it alone")
    try:
        backends = BackendsDir(backends_dir.resolve())
        if undo:
            _undo(backends, dry_run)
            return
        plan = _plan(backends, names)
        is_bad = check and _check_models(models or find_sibling(backends_dir, "models"), plan)
        _register(backends, plan, names, dry_run)
        _refuse_stale(backends, plan)
    except LoadError as error:
        fail(str(error))
    except OSError as error:
        fail(f"cannot change {error.filename}: {error.strerror}; fix that and run this again")
    if is_bad and dry_run:
        sys.exit(1)
    if is_bad:
        typer.echo("Some models have problems, as listed above; --undo takes all this back.")


def _plan(backends: BackendsDir, names: list[str]) -> Takeover:
    installs = find_installs()
    if not installs:
        fail("no engine is installed; run ./install.sh, or install enginebay[transformers]")
    root = find_root() or next(iter(installs.values())).environment
    plan = plan_takeover(backends, installs, root, names)
    if plan.shadows and not names:
        listed = ", ".join(entry.name for entry in plan.shadows)
        fail(f"{listed} in {backends.path} would be in the way; --replace-stock moves it aside")
    return plan


def _check_models(folder: Path | None, plan: Takeover) -> bool:
    """Whether any model has a problem. A folder that cannot be read never stops registration."""
    try:
        if folder is None:
            raise LoadError("there is no models folder beside this one; --models names it")
        reports = check_models(read_models_dir(folder), plan)
    except (LoadError, OSError) as error:
        typer.echo(f"checked no models: {error}")
        return False
    print_models(folder, reports)
    return any(report.is_bad for report in reports.values())


def _register(backends: BackendsDir, plan: Takeover, names: list[str], dry_run: bool) -> None:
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
    if LLAMA_CPP in plan.entries and not dry_run:
        link_llama_cpp(backends)
    for name in filter(plan.left.__contains__, names):
        typer.echo(f"left the name {name} alone, as {plan.left[name]}")
    typer.echo(UNCHANGED if dry_run else "Restart LocalAI, which reads this folder when it starts.")


def _refuse_stale(backends: BackendsDir, plan: Takeover) -> None:
    stale = backends.find_stale()
    if names := sorted(stale.keys() - plan.entries.keys()):
        fail(
            f"{stale[names[0]]} is gone, so LocalAI cannot start {' or '.join(names)}; install "
            "that engine here and register again, or run --undo first"
        )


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
