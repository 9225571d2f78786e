"""Reads what the commands take: texts, pairs, variants and a protein."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..checks import integer
from ..corpus.readers.files import File, find
from ..corpus.readers.reading import Reading
from ..corpus.readers.records import Record, find_column
from ..corpus.sampling import Reservoir

VARIANT_COLUMNS = ("variant", "variants", "mutant", "mutation", "mutations")


class Read(NamedTuple):
    rows: list[str]  # a text for each row, which is "" where the row has none
    summary: str

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.rows))


def with_texts(
    file: Path, lines: int | None, context_column: str | None = None, **flags: Any
) -> dict[str, Any]:
    """The flags, with the texts in place of those that say how to read them."""
    reading = replace(
        Reading.of_table(flags.pop("encoding"), flags.pop("separator"), flags.pop("quotes")),
        column=flags.pop("text_column"),
        sample_by=flags.pop("sample_by"),
        format=flags.pop("format"),
    )
    reading = replace(reading, keeps_blanks=lines is None and reading.sample_by == "line")
    sample = Reservoir[Any](math.inf if lines is None else integer("--lines", lines, 1))
    columns: list[str | None] = []
    for item in File(file, reading).records() if context_column else _texts(file, reading, columns):
        sample.add(item)
    rows = sample.items
    if context_column:
        columns += [(*reading.columns, "text")[0], context_column]
        rows, flags["contexts"] = (column(file, rows, str(name)) for name in columns)
    if not (count := sum(map(bool, rows))):
        raise ValueError(f"{file} holds no text. Name a file that does.")

    summary = f"Read {count:,} texts"
    if sample.seen > len(rows):
        summary += f", drawn at random from all {sample.seen:,},"
    summary += f" of {file}"
    if names := dict.fromkeys(filter(None, columns)):
        summary += f", from the column(s) {', '.join(map(repr, names))}"
    if count < len(rows):
        summary += f". {len(rows) - count:,} more row(s) have no text"
    return flags | {"texts": Read(rows, f"{summary}.")}


def _texts(path: Path, reading: Reading, columns: list[str | None]) -> Iterator[str]:
    """Adds the name of each file's column to `columns`."""
    for found in find(path, reading):
        if found.is_dir():
            from ..corpus.sources import column_name, saved_texts

            table = saved_texts(found, reading)
            columns.append(column_name(table))
            yield from table
        else:
            file = File(found, reading)
            columns.append(file.column_name)
            yield from file


def column(path: Path, records: list[Record], name: str) -> list[str]:
    """The cells under a name in any letter case, with "" for those that are empty."""
    keys = sorted({key for record in records for key in record})
    if (found := find_column(keys, name)) is None:
        raise ValueError(f"Expected one column named {name!r} in {path}, which has {keys}.")
    cells = (record.get(found) for record in records)
    return ["" if cell is None else str(cell) for cell in cells]


def variants_in(path: Path, name: str | None, reading: Reading) -> tuple[list[Record], list[str]]:
    """A table's rows, and the variant in each. A list with no header has one a line."""
    lines = [line.strip() for line in File(path, reading).lines() if line.strip()]
    if not name and lines and re.match(r"[A-Z][0-9]+[A-Z]\b|WT$", lines[0], re.I):
        return [{"variant": line} for line in lines], lines
    names = [name] if name else VARIANT_COLUMNS
    reading = replace(reading, header_names=names, format="csv", overrides_endings=False)
    if not (records := list(File(path, reading).records())):
        raise ValueError(f"{path} holds no variants.")
    if not (name := name or next((each for each in names if find_column(records[0], each)), None)):
        raise ValueError(f"{path} has no column named variant or mutant. Name it with --column.")
    variants = column(path, records, name)
    print(f"Read {len(variants):,} variants of {path}, from the column {name!r}.", file=sys.stderr)
    return records, variants


def protein(given: str) -> str:
    """The sequence itself, in capitals, or the one in the file that it names."""
    if not os.path.exists(given):
        if given.isalpha() and given.isupper():
            return given
        raise FileNotFoundError(f"{given:.60} does not exist. Write a sequence in capitals.")
    texts = list(islice(File(Path(given), Reading()), 2))
    if len(texts) != 1:
        raise ValueError(
            f"{given} must hold one sequence, and has {'more' if texts else 'none'}. One that "
            "takes several lines needs a FASTA header, such as >name."
        )
    return texts[0].removesuffix("*")  # the stop codon
