"""Sends each model to the engine that LocalAI would start for it, once Enginebay is registered."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ...backends import ENGINES, SCRIPTED
from ..localai.config.models_dir import Listing
from ..localai.registration.installs import how_to_install
from ..localai.registration.names import LLAMA_CPP, engine_of, own_name, resolve_alias
from ..localai.registration.takeover import Takeover
from .report import Case, Report, Verdict
from .worker import check_in_worker


def check_models(
    listings: Sequence[Listing], plan: Takeover, engine: str | None = None
) -> dict[Listing, Report]:
    """Each engine checks its models in a process of its own, and all run at once.

    `engine` takes the place of the engines that the models name.
    """
    reports: dict[Listing, Report] = {}
    by_engine: dict[str, list[Listing]] = defaultdict(list)
    for listing in listings:
        if isinstance(outcome := _route(listing, plan, engine), Report):
            reports[listing] = outcome
        else:
            by_engine[outcome].append(listing)
    backends_dir = str(plan.backends.path) if plan.backends else None

    def check(engine: str) -> list[Report]:
        cases = [Case(str(m.path.absolute()), m.index, backends_dir) for m in by_engine[engine]]
        if install := plan.installs.get(ENGINES[0] if engine == SCRIPTED else engine):
            return check_in_worker([*install.command, "--engine", engine], install.variables, cases)
        reason = f"{engine} is not installed; {how_to_install(engine)}"
        return [Report(Verdict.WILL_FAIL, [reason]) for _ in cases]

    with ThreadPoolExecutor() as pool:
        for group, results in zip(by_engine.values(), pool.map(check, by_engine), strict=True):
            reports |= zip(group, results, strict=True)
    targets = {m.name: reports[m] for m in listings if not m.alias}
    return {m: _follow_alias(m, targets) if m.alias else reports[m] for m in listings}


def _route(listing: Listing, plan: Takeover, chosen: str | None) -> Report | str:
    """The engine that gets the model, or else the verdict."""
    if listing.error:
        return Report(Verdict.WILL_FAIL, [listing.error])
    if listing.skipped:
        return Report(Verdict.NOT_OURS, [listing.skipped])
    name = resolve_alias(listing.backend)
    if not name and plan.backends is None:  # With no LocalAI in sight, it is for `serve`.
        return chosen or next(iter(plan.installs), ENGINES[0])
    if not name and ".gguf" not in listing.model.lower():
        return Report(Verdict.NOT_OURS, ["it names no backend, so LocalAI picks one"])
    name = name or LLAMA_CPP
    engine = engine_of(name)
    if engine and (chosen or plan.reaches_us(name) or name == own_name(engine)):
        return chosen or engine
    if engine and plan.displaces(name):
        reason = f"--replace-stock leaves no backend {name}; write `backend: {engine}`"
        return Report(Verdict.WILL_FAIL, [reason])
    why = f", as {plan.left[name]}" if name in plan.left else ""
    return Report(Verdict.NOT_OURS, [f"it stays on LocalAI's {name} backend{why}"])


def _follow_alias(listing: Listing, targets: dict[str, Report]) -> Report:
    if listing.skipped:
        return Report(Verdict.NOT_OURS, [listing.skipped])
    if target := targets.get(listing.alias):
        return Report(target.verdict, [f"it is an alias of {listing.alias}"])
    reason = f"it is an alias of {listing.alias}, but no model here has that name; name one"
    return Report(Verdict.WILL_FAIL, [reason])
