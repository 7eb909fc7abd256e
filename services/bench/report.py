"""Summaries side by side, as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from .summary import Summary

Results = Sequence[tuple[str, Summary]]
"""Each target with its summary."""

PLOTTED = (
    *("Requests/s", "Output tokens/s", "Server CPU per token, µs"),
    *("Time to first token, median ms", "Time per token, median ms", "End-to-end latency, p99 ms"),
)


def figures(summary: Summary) -> dict[str, float | None]:
    return {
        "Completed": summary.num_completed,
        "Failed": summary.num_failed,
        "Prompt tokens": summary.num_prompt_tokens,
        "Output tokens": summary.num_tokens,
        "Requests/s": summary.requests_per_second,
        "Output tokens/s": summary.tokens_per_second,
        "Server CPU per token, µs": summary.cpu_us_per_token,
    } | {
        f"{name}, {statistic} ms": latency and getattr(latency, statistic)
        for name, latency in summary.latencies.items()
        for statistic in ("mean", "median", "p99")
    }


def build_table(results: Results) -> Table:
    table = Table("")
    for target, _ in results:
        table.add_column(Text(target), justify="right", overflow="fold")
    columns = [figures(summary) for _, summary in results]
    for name in columns[0]:
        table.add_row(name, *(_format(column[name]) for column in columns))
    return table


def save_plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = [figures(summary) for _, summary in results]
    names = [name for name in PLOTTED if any(column[name] for column in columns)] or PLOTTED[:1]
    figure = Figure((8, len(names) * (0.7 + 0.3 * len(results))), layout="constrained")
    for name, (axes,) in zip(names, figure.subplots(len(names), squeeze=False), strict=True):
        places = range(len(results))
        bars = axes.barh(places, [column[name] or 0 for column in columns])
        for place, bar in enumerate(bars):
            bar.set_color(f"C{place}")
        axes.bar_label(bars, [_format(column[name]) for column in columns], padding=3)
        axes.set_yticks(places, [target for target, _ in results], parse_math=False)
        axes.set_title(name, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=120)


def _format(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
