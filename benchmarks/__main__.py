"""Runs the benchmarks, and prints their figures as Markdown tables."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

from . import base_size, collation, host_time, objectives, scale, scoring, threads, training, words
from .inputs import Texts
from .results import Result, Row, draw_speedups, print_table

BENCHMARKS: dict[str, Callable[[Texts], Iterable[Row]]] = {
    "collation": collation.measure,
    "base-size": base_size.measure,
    "training": training.measure,
    "host-time": host_time.measure,
    "objectives": objectives.measure,
    "scale": scale.measure,
    "scoring": scoring.measure,
    "threads": threads.measure,
    "words": words.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--data", type=Path, help="The corpora. Default: Python's own docs.")
    parser.add_argument("--chart", type=Path, help="Where to draw the speed-ups.")
    flags = parser.parse_args()
    if flags.data and not flags.data.is_dir():
        parser.error(f"--data {flags.data} is not a folder.")

    texts, results = Texts(flags.data), []
    for name in flags.only:
        print(f"\n## {name}\n")
        results += print_table(BENCHMARKS[name](texts))
    if flags.chart:
        draw_speedups([row for row in results if isinstance(row, Result)], flags.chart)


if __name__ == "__main__":
    main()
