"""Prints reports. What a file said is never markup, and never steers the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ...common.logs import CONTROL_CHARACTERS
from ..localai.config.models_dir import Listing
from .report import Report, Rows, Verdict

STYLES = {
    Verdict.SERVED: "green",
    Verdict.HANDED_OVER: "cyan",
    Verdict.NOT_OURS: "dim",
    Verdict.WILL_FAIL: "red",
    Verdict.UNCHECKED: "yellow",
}
MAX_NAME_WIDTH = 40

console = Console(highlight=False, soft_wrap=True)


def print_rows(title: str, rows: Rows) -> None:
    console.print(title, style="bold")
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        console.print(Text(f"  {label:{width}} ", "cyan"), _plain(value))
    console.print()


def print_models(folder: Path, reports: Mapping[Listing, Report]) -> None:
    """A line for each model."""
    console.print(_plain(f"Models in {folder}"), style="bold")
    width = min(max((len(listing.name) for listing in reports), default=0), MAX_NAME_WIDTH)
    for listing, report in reports.items():
        notes = [
            *report.reasons,
            *(f"problem: {each}" for each in report.problems),
            *(f"warning: {each}" for each in report.warnings),
        ]
        detail = "; ".join(notes).replace(str(listing.path.absolute()), listing.path.name)
        console.print(
            _plain(f"  {listing.name:{width}} "),
            Text(f"{report.verdict:11} ", STYLES[report.verdict]),
            _plain(" ".join(detail.split())),
        )
    counts = Counter(report.verdict for report in reports.values())
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    console.print(summary or "  No .yaml or .yml file is there.", end="\n\n")


def print_findings(warnings: Sequence[str], problems: Sequence[str]) -> None:
    for label, style, messages in (("warning", "yellow", warnings), ("problem", "red", problems)):
        for message in messages:
            console.print(Text(f"{label}:", style), _plain(message))
    if not (warnings or problems):
        console.print("No problems found.", style="green")


def _plain(text: str) -> Text:
    return Text(text.translate(CONTROL_CHARACTERS))
