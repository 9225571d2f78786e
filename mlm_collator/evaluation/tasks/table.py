"""A task's file -> its rows, in which long texts are cut and each `ClassLabel` is its name."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from ...corpus.copies.keys import LONGEST_READ
from ...corpus.readers import files
from ...corpus.readers.formats import FORMATS
from ...corpus.readers.reading import SAMPLE, Reading
from ...corpus.readers.records import Record
from ...corpus.readers.tables import columnar
from ...corpus.readers.tables.header import SEPARATORS, find_start
from .advice import NeedsOptions
from .columns import LABELS, Named

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.I)


class TaskRows(NamedTuple):
    rows: list[Record]
    totals: int = 0  # the rows that sum up a spreadsheet, and are left out
    has_semicolons: bool = False


def read_table(path: Path, reading: Reading, named: Named) -> TaskRows:
    names = [name for name in named.all if not name.isdigit()]
    reading = replace(reading, header_names=names or ["text", *LABELS], numbers_columns=not names)
    try:
        found = files.find(path, reading)
        parts = [TaskRows([*_saved_rows(p)]) if p.is_dir() else _of_file(p, reading) for p in found]
    except ValueError as error:
        raise _with_advice(error, path, reading) from None
    rows = [row for part in parts for row in part.rows if any(map(is_filled, row.values()))]
    if not rows:
        raise ValueError(f"{path} holds no examples.")
    return TaskRows(rows, sum(p.totals for p in parts), all(p.has_semicolons for p in parts))


def _with_advice(error: ValueError, path: Path, reading: Reading) -> ValueError:
    if "--no_quotes" in str(error):
        return NeedsOptions(str(error), quotes=False)
    if "--encoding" in str(error) and reading.encoding == "utf-8" and path.is_file():
        head = files.File(path, reading).head()
        is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if is_wide or "NUL" not in str(error):
            encoding = "utf-16" if is_wide else "cp1252"
            return NeedsOptions(f"{path} is not UTF-8 text.", encoding=encoding)
    return error


def is_filled(cell: Any) -> bool:
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is not None and not is_nan and cell != [] and str(cell).strip() != ""


def _saved_rows(folder: Path) -> Iterator[Record]:
    dataset = datasets.load_from_disk(folder)
    return (_flattened(row, dataset.features) for row in dataset)


def _of_file(path: Path, reading: Reading) -> TaskRows:
    reading = replace(reading, format=_format_of(path, reading))
    file, features = files.File(path, reading), {}
    if file.format in ("parquet", "arrow"):
        features = datasets.Features.from_arrow_schema(columnar.schema(file, file.format))
    rows = [_flattened(record, features) for record in file.records()]
    if not (rows and file.format in SEPARATORS):
        return TaskRows(rows)
    start = find_start(file.name, [*islice(file.lines(), SAMPLE)], SEPARATORS[file.format], reading)
    has_total = bool(_TOTAL.fullmatch(next(filter(None, rows[-1].values()), "")))
    return TaskRows(rows[: len(rows) - has_total], has_total, start.separator == ";")


def _format_of(path: Path, reading: Reading) -> str:
    """A task has columns. So a file that a corpus would take for prose, or refuse, is a table."""
    with suppress(ValueError):
        name = files.File(path, reading).format
        if FORMATS[name].has_columns or name == "conll":
            return name
    return "tsv"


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
