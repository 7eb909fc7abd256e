"""`enginebay doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ...backends import ENGINES, SCRIPTED
from ...backends.shared.gpu import explain_unusable_gpu
from ...common.errors import LoadError
from ..doctor import machine
from ..doctor.printing import print_findings, print_models, print_rows
from ..doctor.report import Report, Verdict
from ..doctor.routing import check_models
from ..localai.config.models_dir import Listing, list_models, read_models_dir
from ..localai.registration.backends_dir import BackendsDir
from ..localai.registration.installs import Install, find_installs, find_root, how_to_install
from ..localai.registration.names import STOCK_NAMES
from ..localai.registration.takeover import plan_takeover
from .arguments import current_engine, find_sibling

Findings = tuple[list[str], list[str]]
"""Warnings, then problems."""


def doctor(
    config: Annotated[
        Path | None,
        typer.Option("--config", metavar="PATH", help="A model's YAML, or a models folder."),
    ] = None,
    backends: Annotated[
        Path | None,
        typer.Option(
            "--backends",
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="LocalAI's --backends-path, if it is not beside the models folder.",
        ),
    ] = None,
) -> None:
    """Show the hardware and engines, and check models without loading their weights."""
    engine, installs = current_engine(), find_installs()
    print_rows("Hardware", machine.describe_hardware())
    print_rows("Engines", machine.describe_engines(installs))
    print_rows("This environment", machine.describe_environment(engine))
    try:
        warnings, problems = _show_models(config, backends, installs) if config else ([], [])
    except (LoadError, OSError) as error:
        warnings, problems = [], [str(error)]
    if engine != SCRIPTED and engine not in installs:
        problems.append(f"{engine} is not installed; {how_to_install(engine)}")
    if engine != SCRIPTED and (warning := explain_unusable_gpu(engine)):
        warnings.append(warning)
    print_findings(warnings, problems)
    if problems:
        sys.exit(1)


def _show_models(path: Path, backends: Path | None, installs: dict[str, Install]) -> Findings:
    listings = read_models_dir(path) if path.is_dir() else list_models([path])
    if not listings:
        raise LoadError(f"{path} has no .yaml or .yml file; name LocalAI's models folder")
    backends = backends or find_sibling(path if path.is_dir() else path.parent, "backends")
    folder = BackendsDir(backends.resolve()) if backends else None
    plan = plan_takeover(folder, installs, find_root(), STOCK_NAMES)
    is_chosen = current_engine() != next(iter(installs), ENGINES[0])
    reports = check_models(listings, plan, current_engine() if is_chosen else None)
    if path.is_dir() or len(listings) > 1:
        return _show_several(path, reports)
    return _show_one(listings[0], reports[listings[0]])


def _show_several(path: Path, reports: dict[Listing, Report]) -> Findings:
    print_models(path, reports)
    found = reports.values()
    is_doubtful = any(each.warnings or each.verdict == Verdict.UNCHECKED for each in found)
    is_bad = any(each.is_bad for each in found)
    return (
        ["some models have warnings or are unchecked, as listed above"] if is_doubtful else [],
        ["some models will fail or have problems, as listed above"] if is_bad else [],
    )


def _show_one(listing: Listing, report: Report) -> Findings:
    # `serve --config` would fail on files that are out of reach, and scripts ask this first.
    is_unread = report.verdict == Verdict.UNCHECKED and not (report.facts or listing.is_pending)
    fails = is_unread or report.verdict == Verdict.WILL_FAIL
    verdict = report.verdict if fails else f"{report.verdict}: {'; '.join(report.reasons)}"
    print_rows("Model", [("verdict", verdict), *report.facts])
    warnings, problems = report.warnings, report.problems
    if fails:
        return warnings, [*report.reasons, *problems]
    if report.verdict == Verdict.UNCHECKED:
        return [*warnings, "a part of the check could not run"], problems
    return warnings, problems
