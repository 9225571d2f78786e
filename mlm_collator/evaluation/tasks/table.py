"""A task's file -> its rows, in which long texts are cut and each `ClassLabel` is its name."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from ...corpus.copies import LONGEST_READ
from ...corpus.readers import columnar, files
from ...corpus.readers.formats import FORMATS
from ...corpus.readers.reading import SAMPLE, Reading
from ...corpus.readers.records import Record, folded
from .columns import USUAL_NAMES, Named

_DELIMITED = ("csv", "tsv")


def read_rows(path: Path, reading: Reading, named: Named) -> list[Record]:
    rows: list[Record] = []
    for found in files.find(path, reading):
        rows += _saved_rows(found) if found.is_dir() else _file_rows(found, reading, named)
    rows = [row for row in rows if any(map(is_filled, row.values()))]
    if not rows:
        raise ValueError(f"{path} holds no examples.")
    return rows


def is_filled(cell: Any) -> bool:
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is not None and not is_nan and cell != [] and str(cell).strip() != ""


def _saved_rows(folder: Path) -> Iterator[Record]:
    dataset = datasets.load_from_disk(folder)
    return (_flattened(row, dataset.features) for row in dataset)


def _file_rows(path: Path, reading: Reading, named: Named) -> list[Record]:
    reading = replace(reading, format=_format_of(path, reading))
    file, features = files.File(path, reading), {}
    if file.format in _DELIMITED:
        return _delimited_rows(file, named)
    if file.format in ("parquet", "arrow"):
        features = datasets.Features.from_arrow_schema(columnar.schema(file, file.format))
    return [_flattened(record, features) for record in file.records()]


def _format_of(path: Path, reading: Reading) -> str:
    """A task has columns. So a file that a corpus would take for prose, or refuse, is a table."""
    with suppress(ValueError):
        name = files.File(path, reading).format
        if FORMATS[name].has_columns or name == "conll":
            return name
    return "tsv"


def _delimited_rows(file: files.File, named: Named) -> list[Record]:
    """The header is the line with a known name. With columns named by number, there may be none."""
    opening = "\n".join(islice(file.lines(), SAMPLE))
    between_cells = re.escape('\n\t,;|"' + (file.reading.separator or ""))
    cells = {folded(cell) for cell in re.split(f"[{between_cells}]", opening)}
    names = [name for name in named.all if not name.isdigit()] or USUAL_NAMES
    known = next((name for name in names if folded(name) in cells), None)
    is_by_number = bool(named.all) and all(name.isdigit() for name in named.all)
    if not is_by_number:
        return _rows_of(file, column=known or names[0])

    if known is None:
        rows = _rows_of(file, has_header=False)
        if rows and not _has_header(rows, named):
            return rows
    return _rows_of(file, column=known or "text")


def _rows_of(file: files.File, **reading: Any) -> list[Record]:
    records = files.File(file.path, replace(file.reading, **reading)).records()
    return [_flattened(record, {}) for record in records]


def _has_header(rows: list[Record], named: Named) -> bool:
    """Whether the first row's label is a word that no other row has."""
    if named.label is None:
        return False
    first, *others = (row.get(named.label, "") for row in rows)
    return first not in others and not re.fullmatch(r"[-+.\deE\s]*", first)


def _flattened(record: Record, features: Any, prefix: str = "") -> Record:
    """`{"article": {"body": ...}}` has the column `article.body`."""
    row: Record = {}
    for name, cell in record.items():
        feature = features.get(name) if isinstance(features, dict) else None
        if isinstance(cell, dict):
            row |= _flattened(cell, feature, f"{prefix}{name}.")
        elif isinstance(cell, str):
            row[prefix + name] = cell.strip()[:LONGEST_READ]
        else:
            row[prefix + name] = _with_class_names(cell, feature)
    return row


def _with_class_names(cell: Any, feature: Any) -> Any:
    if isinstance(cell, list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [_with_class_names(item, inner) for item in cell]
    is_class = isinstance(feature, datasets.ClassLabel) and cell is not None and cell >= 0
    return feature.int2str(cell) if is_class else cell
