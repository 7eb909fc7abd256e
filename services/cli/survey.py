"""Says what will become of each model in LocalAI's models folder once Enginebay is registered."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ...common.logs import CONTROL_CHARACTERS
from ..localai.backend_names import FORCED_TYPES, engine_of, own_name
from ..localai.models_dir import Listing
from .diagnose import diagnose_in
from .diagnosis import Case, Diagnosis, Verdict
from .installs import how_to_install
from .takeover import Takeover

STYLES = {
    Verdict.SERVED: "green",
    Verdict.HANDED_OVER: "cyan",
    Verdict.NOT_OURS: "dim",
    Verdict.WILL_FAIL: "red",
    Verdict.UNCHECKED: "yellow",
}
MAX_NAME_WIDTH = 40

Row = tuple[Listing, Diagnosis]


def find_sibling(folder: Path, name: str) -> Path | None:
    """LocalAI's `models` or `backends` folder: by LocalAI's variables, or else beside `folder`."""
    for variable in (f"LOCALAI_{name.upper()}_PATH", f"{name.upper()}_PATH"):
        if given := os.environ.get(variable):
            return Path(given).resolve()
    sibling = Path(os.path.abspath(folder)).parent / name
    is_source_code = os.path.exists(sibling / "__init__.py")  # Enginebay has a `backends` too.
    return sibling.resolve() if os.path.isdir(sibling) and not is_source_code else None


def survey(listings: Sequence[Listing], plan: Takeover) -> list[Row]:
    """Each engine checks its models in a process of its own, and all run at once."""
    diagnoses: dict[Listing, Diagnosis] = {}
    by_engine: dict[str, list[Listing]] = defaultdict(list)
    for listing in listings:
        if isinstance(outcome := _route(listing, plan), Diagnosis):
            diagnoses[listing] = outcome
        else:
            by_engine[outcome].append(listing)
    backends_dir = str(plan.backends.path) if plan.backends else None

    def check(engine: str) -> list[Diagnosis]:
        cases = [Case(str(m.path.absolute()), m.index, backends_dir) for m in by_engine[engine]]
        return diagnose_in(plan.installs[engine], cases)

    with ThreadPoolExecutor() as pool:
        for group, results in zip(by_engine.values(), pool.map(check, by_engine), strict=True):
            diagnoses |= zip(group, results, strict=True)
    targets = {m.name: diagnoses[m] for m in listings if not m.alias}
    return [(m, _follow_alias(m, targets) if m.alias else diagnoses[m]) for m in listings]


def _route(listing: Listing, plan: Takeover) -> Diagnosis | str:
    """The engine that LocalAI will start for the model, or else the verdict."""
    if listing.error:
        return Diagnosis(Verdict.WILL_FAIL, [listing.error])
    if listing.skipped:
        return Diagnosis(Verdict.NOT_OURS, [listing.skipped])
    if not listing.backend:
        return Diagnosis(Verdict.NOT_OURS, ["it names no backend, so LocalAI picks one"])
    name = listing.backend.lower()
    name = "transformers" if name in FORCED_TYPES else name
    engine = engine_of(name)
    if engine and (plan.reaches_us(name) or name == own_name(engine)):
        return engine if engine in plan.installs else not_installed(engine)
    if plan.displaces(name):
        fix = f"write `backend: {engine}`" if engine else "name another backend"
        return Diagnosis(Verdict.WILL_FAIL, [f"--replace-stock leaves no backend {name}; {fix}"])
    reason = f"it stays on LocalAI's {name} backend"
    if name in plan.left:
        reason += f", as {plan.left[name]}"
    return Diagnosis(Verdict.NOT_OURS, [reason])


def not_installed(engine: str) -> Diagnosis:
    return Diagnosis(Verdict.WILL_FAIL, [f"{engine} is not installed; {how_to_install(engine)}"])


def _follow_alias(listing: Listing, targets: dict[str, Diagnosis]) -> Diagnosis:
    if listing.skipped:
        return Diagnosis(Verdict.NOT_OURS, [listing.skipped])
    if target := targets.get(listing.alias):
        return Diagnosis(target.verdict, [f"it is an alias of {listing.alias}"])
    reason = f"it is an alias of {listing.alias}, but no model here has that name; name one"
    return Diagnosis(Verdict.WILL_FAIL, [reason])


def show_survey(folder: Path, rows: Sequence[Row]) -> bool:
    """Print a line for each model, and say whether any will fail."""
    console = Console(highlight=False, soft_wrap=True)
    console.print(plain(f"Models in {folder}"), style="bold")
    width = min(max((len(listing.name) for listing, _ in rows), default=0), MAX_NAME_WIDTH)
    for listing, diagnosis in rows:
        notes = [*diagnosis.reasons, *(f"warning: {each}" for each in diagnosis.warnings)]
        detail = "; ".join(notes).replace(str(listing.path.absolute()), listing.path.name)
        console.print(
            plain(f"  {listing.name:{width}} "),
            Text(f"{diagnosis.verdict:11} ", STYLES[diagnosis.verdict]),
            plain(" ".join(detail.split())),
        )
    counts = Counter(diagnosis.verdict for _, diagnosis in rows)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    console.print(summary or "  No .yaml or .yml file is there.", end="\n\n")
    return Verdict.WILL_FAIL in counts


def plain(text: str) -> Text:
    """What a file said is never markup, and never steers the terminal."""
    return Text(text.translate(CONTROL_CHARACTERS))
