"""`enginebay bench`."""

import importlib.util
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec
import psutil
import typer
import uvloop
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from ...common.grpc_auth import TOKEN_VARIABLE
from ..bench.clients import connect
from ..bench.load import Client, RequestFailed, run_load
from ..bench.report import build_table, save_plot
from ..bench.summary import Summary
from ..bench.workload import Kind, Workload
from .arguments import fail

DEFAULT_CONCURRENCY = 8


@dataclass(frozen=True, slots=True)
class Pace:
    concurrency: int | None
    rate: float | None


def bench(
    targets: Annotated[
        list[str], typer.Argument(help="HOST:PORT of a LocalAI backend, or an OpenAI server's URL.")
    ],
    kind: Annotated[Kind, typer.Option("--workload")] = Kind.RANDOM,
    requests: Annotated[int, typer.Option(min=1)] = 32,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="The most open requests [default: 8; any at a rate].")
    ] = None,
    rate: Annotated[float | None, typer.Option(min=0.001, help="Requests a second.")] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 128,
    output_tokens: Annotated[int, typer.Option(min=1)] = 48,
    prefix_tokens: Annotated[int, typer.Option(min=1, help="For --workload prefix.")] = 1024,
    temperature: Annotated[float, typer.Option(min=0)] = 0.0,
    seed: int = 0,
    model: Annotated[str, typer.Option(help="[default: the first that the server lists]")] = "",
    load: Annotated[bool, typer.Option("--load", help="Send LoadModel to gRPC targets.")] = False,
    token: Annotated[str, typer.Option(envvar=TOKEN_VARIABLE, help="The bearer token.")] = "",
    pid: Annotated[
        list[int] | None, typer.Option(min=1, help="The server, for its CPU time; repeatable.")
    ] = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the figures.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw a comparison.")] = None,
) -> None:
    """Measure servers, one after another, on the same seeded workload."""
    pids = _pair_pids(pid or [], len(targets))
    _check_outputs(json, plot)
    if load and not model:
        fail("--load needs the model to load; add --model")
    pace = Pace(concurrency or (None if rate else DEFAULT_CONCURRENCY), rate)
    workload = Workload(
        kind=kind,
        num_requests=requests,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        prefix_tokens=prefix_tokens,
        temperature=temperature,
        seed=seed,
    )
    results = []
    for variant, target in enumerate(targets):
        connection = connect(target, model=model, token=token, load=load)
        try:
            measuring = _measure(target, connection, workload, variant, pace, pids[variant])
            results.append((target, uvloop.run(measuring)))
        except RequestFailed as error:
            fail(f"cannot measure {target}: {error}")
    Console().print(build_table(results))
    if json:
        entries = [{"target": name} | msgspec.structs.asdict(summary) for name, summary in results]
        document = {"workload": workload, "pace": pace, "results": entries}
        json.write_bytes(msgspec.json.format(msgspec.json.encode(document)))
    if plot:
        save_plot(results, plot)
    for target, summary in results:
        if summary.num_failed:
            fail(f"{summary.num_failed} requests to {target} failed; first {summary.first_error}")


async def _measure(
    target: str,
    connection: AbstractAsyncContextManager[Client],
    workload: Workload,
    variant: int,
    pace: Pace,
    pid: int | None,
) -> Summary:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        task = progress.add_task(escape(target), total=workload.num_requests)
        async with connection as client:
            one = replace(workload, num_requests=1, output_tokens=min(workload.output_tokens, 4))
            (warm_up,) = (await run_load(client, one.jobs(f"warm-up {variant}"))).traces
            if warm_up.error:
                raise RequestFailed(warm_up.error)
            run = await run_load(
                client,
                workload.jobs(variant),
                concurrency=pace.concurrency,
                rate=pace.rate,
                seed=workload.seed,
                pid=pid,
                on_done=lambda: progress.advance(task),
            )
    return Summary.of(run)


def _pair_pids(pids: list[int], num_targets: int) -> list[int | None]:
    if len(pids) not in (0, 1, num_targets):
        fail(f"there are {len(pids)} pids for {num_targets} targets; give one, or one for each")
    for pid in pids:
        if not psutil.pid_exists(pid):
            fail(f"no process has the pid {pid}; --pid needs a server on this machine")
    return [pids[index % len(pids)] if pids else None for index in range(num_targets)]


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Check that the output files can be written before the run starts, as it may be long."""
    for path in (json, plot):
        if path and not path.parent.is_dir():
            fail(f"cannot write {path}: its folder does not exist")
    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        fail("--plot names a .png, .svg or .pdf file")
    if plot and importlib.util.find_spec("matplotlib") is None:
        fail("--plot needs matplotlib; run ./install.sh --dev")
