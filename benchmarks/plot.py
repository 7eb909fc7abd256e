"""Draws the figure in docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from .compare import Results, median, tokens_per_second


def save_plot(panels: Mapping[str, Results], path: Path) -> None:
    figure = Figure((10, 3), layout="constrained")
    for (title, results), axes in zip(panels.items(), figure.subplots(1, len(panels)), strict=True):
        speeds = {name: median(rounds, tokens_per_second) for name, rounds in results.items()}
        names = sorted(speeds, key=speeds.__getitem__)
        colours = ["C0" if name.startswith("Enginebay") else "0.7" for name in names]
        bars = axes.barh(names, [speeds[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_title(f"{title}: output tokens a second", loc="left")
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
