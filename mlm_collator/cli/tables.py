"""Reads all the columns of a small table, as a spreadsheet or a script saved it."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..corpus.formats import MAX_LINE_LENGTH, SAMPLE, Reading, json_rows


class Table(NamedTuple):
    path: Path
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def read(cls, path: Path, reading: Reading, names: Sequence[str]) -> Table:
        """A CSV, TSV or JSON table. Its header is the first row that has one of these `names`.

        Without one, the header is empty and each line is a row of one cell.
        """
        try:
            with path.open(encoding=reading.encoding, newline="") as file:
                lines = [line.removeprefix("\ufeff") for line in file]
        except UnicodeError:
            raise ValueError(
                f"{path} is not {reading.encoding.upper()} text. Name its encoding with --encoding."
            ) from None
        for separator in (separators := reading.separator or "\t;|,"):
            rows = _rows(path, lines, separator, reading)
            for at, header in enumerate(rows[:SAMPLE]):
                if _find(header, names) and (len(header) > 1 or separator == separators[-1]):
                    return cls(path, header, [_fitted(row, header, path) for row in rows[at + 1 :]])
        return cls(path, [], [[line.strip()] for line in lines if line.strip()])

    def column(self, *names: str) -> list[str]:
        """The cells under the first of these names, in any letter case."""
        found = _find(self.header, names)
        if len(found) != 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {' or '.join(names)}.")
        return [row[found[0]].strip() for row in self.rows]


def _find(header: list[str], names: Sequence[str]) -> list[int]:
    folded = [each.strip().casefold() for each in header]
    name = next((name for name in map(str.casefold, names) if name in folded), None)
    return [at for at, each in enumerate(folded) if each == name]


def _rows(path: Path, lines: list[str], separator: str, reading: Reading) -> list[list[str]]:
    """The rows that are not empty."""
    if path.suffix.lower() in (".json", ".jsonl"):
        objects = [row for _, row in json_rows(str(path), iter(lines))]
        keys = list(dict.fromkeys(key for row in objects for key in row))
        return [keys, *([str(row.get(key) or "") for key in keys] for row in objects)]
    csv.field_size_limit(MAX_LINE_LENGTH)
    quoting: Any = csv.QUOTE_MINIMAL if reading.quotes else csv.QUOTE_NONE
    table = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True)
    return [row for row in table if any(map(str.strip, row))]


def _fitted(row: list[str], header: list[str], path: Path) -> list[str]:
    if any(map(str.strip, row[len(header) :])):
        raise ValueError(
            f"A row of {path} has {len(row)} cells and the header {len(header)}: {row!r:.80}. "
            "Quote the cells that hold the separator."
        )
    return (row + [""] * len(header))[: len(header)]
