"""Reads what `score` and `mutations` take beside plain texts: pairs, variants and a protein."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ..corpus.readers.files import File
from ..corpus.readers.reading import SAMPLE, Reading
from ..corpus.readers.records import Record, find_column

VARIANT_COLUMNS = ("variant", "variants", "mutant", "mutation", "mutations")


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
    cells = {cell.strip().casefold() for cell in re.split(r'[\n\t,;|"]', "\n".join(lines[:SAMPLE]))}
    if not (name := name or next(filter(cells.__contains__, VARIANT_COLUMNS), None)):
        raise ValueError(f"{path} has no column named variant or mutant. Name it with --column.")
    reading = replace(reading, column=name, format="csv", overrides_endings=False)
    if not (records := list(File(path, reading).records())):
        raise ValueError(f"{path} holds no variants.")
    return records, column(path, records, name)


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
