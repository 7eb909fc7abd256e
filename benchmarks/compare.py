"""Measures several sides in turn, round after round, and reports medians as ratios."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich.console import Console
from rich.table import Table

from enginebay.services.bench.summary import Summary
from enginebay.services.bench.workload import Job

console = Console(width=150)


@dataclass(frozen=True, slots=True)
class Side:
    pid: int
    run: Callable[[list[Job], int], Summary]
    """Takes the jobs, and how many of them may be open at once."""
    load_seconds: float | None = None
    """What a peer's load took by its own clock, which leaves out the start of Python."""


@dataclass(frozen=True, slots=True)
class Load:
    jobs: Callable[[str], list[Job]]
    """Takes a variant. Each measurement has its own, so that no prefix cache helps."""
    concurrency: int


@dataclass(frozen=True, slots=True)
class Choices:
    """What the command line chose, for the comparisons on a CPU."""

    models: Sequence[str] = ("smollm2-135m",)
    bits: Sequence[int] = (16, 8, 4)
    formats: Sequence[str] = ("gguf", "safetensors")
    streams: Sequence[int] = (1, 16)
    other: Path | None = None


Results = dict[str, list[Summary]]
"""Each side's rounds. The first side is the one that ratios refer to."""


class Bench(contextlib.ExitStack):
    """Holds started sides. Only the one being measured runs; the others are suspended."""

    def __init__(self, rounds: int, choices: Choices | None = None) -> None:
        super().__init__()
        self.rounds, self.choices = rounds, choices or Choices()
        self.sides: dict[str, Side] = {}

    def add(self, name: str, starting: contextlib.AbstractContextManager[Side]) -> None:
        console.log(f"starting {name}")
        side = self.sides[name] = self.enter_context(starting)
        _warm_up(name, side)
        _signal(side, psutil.Process.suspend)
        self.callback(_signal, side, psutil.Process.resume)

    @contextlib.contextmanager
    def awake(self, name: str) -> Iterator[Side]:
        _signal(side := self.sides[name], psutil.Process.resume)
        try:
            yield side
        finally:
            _signal(side, psutil.Process.suspend)

    def compare(self, title: str, load: Load, names: Sequence[str] = ()) -> Results:
        results: Results = {name: [] for name in names or self.sides}
        for number in range(self.rounds):
            for name in reversed(results) if number % 2 else results:
                with self.awake(name) as side:
                    _warm_up(name, side)  # The system may have paged it out meanwhile.
                    summary = side.run(load.jobs(f"{title} {number} {name}"), load.concurrency)
                results[name].append(_check(name, summary))
        report(title, results)
        return results


def median(rounds: Sequence[Summary], figure: Callable[[Summary], float]) -> float:
    return statistics.median(map(figure, rounds))


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and then the range."""
    median, low, high = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{median} ({low}-{high})"


def tokens_per_second(summary: Summary) -> float:
    return summary.tokens_per_second


def first_token_ms(summary: Summary) -> float:
    return summary.time_to_first_token.median if summary.time_to_first_token else 0.0


def next_token_ms(summary: Summary) -> float:
    return summary.time_per_token.median if summary.time_per_token else 0.0


def report(title: str, results: Mapping[str, Sequence[Summary]]) -> None:
    columns = "Tokens/s", "Ratio", "First, ms", "Next, ms", "CPU µs a token", "Tokens"
    table = Table("", *columns, title=title)
    base = median(next(iter(results.values())), tokens_per_second)
    for name, rounds in results.items():
        speeds = [summary.tokens_per_second for summary in rounds]
        table.add_row(
            name,
            spread(speeds),
            f"{statistics.median(speeds) / base:.2f}",
            spread([first_token_ms(summary) for summary in rounds], 0),
            spread([next_token_ms(summary) for summary in rounds]),
            f"{median(rounds, lambda summary: summary.cpu_us_per_token or 0):,.0f}",
            f"{rounds[0].num_prompt_tokens} + {rounds[0].num_tokens}",
        )
    console.print(table)


def processes(side: Side) -> list[psutil.Process]:
    root = psutil.Process(side.pid)
    return [root, *root.children(recursive=True)]


def _signal(side: Side, send: Callable[[psutil.Process], None]) -> None:
    for process in processes(side):
        with contextlib.suppress(psutil.NoSuchProcess):
            send(process)


def _warm_up(name: str, side: Side) -> None:
    _check(name, side.run([Job("One, two, three, four, five, six, seven,", 3)], 1))


def _check(name: str, summary: Summary) -> Summary:
    if summary.num_failed:
        raise SystemExit(f"{summary.num_failed} requests to {name} failed: {summary.first_error}")
    return summary
