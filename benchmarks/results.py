"""Measured figures, as a table and as a chart."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator


@dataclass(frozen=True)
class Result:
    name: str
    value: float
    detail: str
    style: str = "{:.1f}×"
    is_speedup: bool = False  # over transformers' own classes

    def cells(self) -> dict[str, str]:
        return {
            "measure": self.name,
            "result": self.style.format(self.value),
            "detail": self.detail,
        }


Row = Result | dict[str, str]


def print_table(rows: Iterable[Row]) -> list[Row]:
    """Print each row as soon as it is measured."""
    printed: list[Row] = []
    for row in rows:
        cells = row.cells() if isinstance(row, Result) else row
        if not printed:
            print("|", " | ".join(cells), "|\n|" + "---|" * len(cells))
        print("|", " | ".join(cells.values()), "|", flush=True)
        printed.append(row)
    return printed


def draw_speedups(results: list[Result], path: Path) -> None:
    shown = [result for result in results if result.is_speedup]
    figure = Figure(figsize=(10, 0.9 + 0.36 * len(shown)), layout="constrained")
    axes = figure.subplots()
    values = [result.value for result in shown]
    bars = axes.barh([result.name for result in shown], [v - 1 for v in values], 0.65, left=1)
    axes.bar_label(bars, [f"{value:.{0 if value >= 10 else 1}f}×" for value in values], padding=3)
    axes.set_xscale("log")
    axes.margins(x=0.15)  # room for the labels
    axes.minorticks_off()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.set_xlabel("speed over the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
