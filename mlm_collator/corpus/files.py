"""Users' files -> their texts, the same however a file was saved.

`datasets` stores and caches what this yields. Its own text, CSV and JSON loaders are not used: they
infer types ("007", "NA" and dates stop being text), and load a line before its size can be checked.
"""

from __future__ import annotations

import csv
import gzip
import json
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

MAX_LINE_LENGTH = 2**27  # characters

_SAMPLE = 20  # lines in which to look for the columns
_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the usual one first
_JSON = (".jsonl", ".ndjson", ".json")
_ARCHIVES = (".bz2", ".xz", ".zst", ".zip", ".7z", ".tgz")
_FORMATS = (".txt", ".text", ".parquet", *_SEPARATORS, *_JSON)


@dataclass(frozen=True)
class Reading:
    encoding: str = "utf-8"
    column: str | None = None
    separator: str | None = None
    quotes: bool = True

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(
                f"--encoding {self.encoding} is unknown. Try cp1252 or utf-16."
            ) from None
        if self.separator in ("tab", r"\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"--separator must be one character or tab, got {self.separator!r}.")


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (path / "dataset_info.json").is_file() and (path / "state.json").is_file()


def find(paths: Iterable[Path]) -> list[Path]:
    """The files and saved datasets named, with a folder's files in the order of their names."""
    found = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Check the path.")
        if not path.is_dir() or is_saved_dataset(path):
            found.append(path)
            continue
        inside = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
        ]
        skipped = [file for file in inside if _format(file) not in _FORMATS]
        if len(skipped) == len(inside):
            raise ValueError(
                f"{path} holds no file that ends in {', '.join(_FORMATS)}. Name its files one by "
                "one to read them as plain text."
            )
        if skipped:
            warnings.warn(
                f"Skipping {len(skipped)} file(s) of no known format, such as {skipped[0]}. Name "
                "them one by one to read them as plain text.",
                stacklevel=2,
            )
        found += [file for file in inside if _format(file) in _FORMATS]
    return found


def texts(paths: Iterable[Path], reading: Reading) -> Iterator[str]:
    for path in paths:
        yield from tidy(_cells(path, reading))


def tidy(cells: Iterable[str | None]) -> Iterator[str]:
    """Drop null and blank cells, and what an editor may have added to the others."""
    for cell in cells:
        if cell and (text := cell.removeprefix("\ufeff").strip()):
            yield text.replace("\r\n", "\n")


def text_column(source: object, names: Sequence[str], reading: Reading) -> str:
    """The column asked for, or the one called "text" in any case, or the only one."""
    if reading.column and names.count(reading.column) == 1:
        return reading.column
    matches = _matches(names, reading)
    if len(matches) == 1:
        return matches[0]
    if reading.column is None and len(names) == 1 and names[0].strip().isidentifier():
        warnings.warn(
            f"Reading the column {names[0]!r:.60} of {source}. If that is not the name of its "
            'text, add or rename a column "text". If it is, --text_column says so.',
            stacklevel=2,
        )
        return names[0]
    wanted = f"{'several columns' if matches else 'no column'} named {reading.column or 'text'!r}"
    raise ValueError(f"{source} has {wanted} among {list(names)!r:.200}. Pass --text_column NAME.")


def column_of(source: object, features: Any, reading: Reading) -> str:
    """`text_column` for a dataset, whose features tell which columns hold strings."""
    strings = [name for name in features if "string" in getattr(features[name], "dtype", "")]
    return text_column(source, strings, reading)


def _matches(names: Iterable[str], reading: Reading) -> list[str]:
    wanted = (reading.column or "text").casefold()
    return [name for name in names if name.strip().casefold() == wanted]


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _cells(path: Path, reading: Reading) -> Iterable[str | None]:
    if path.is_dir() or _format(path) == ".parquet":
        return _arrow_cells(path, reading)
    if _format(path) in _ARCHIVES:
        raise ValueError(f"{path} is compressed, and not with gzip. Unpack it first.")
    lines = _lines(path, reading.encoding)
    if _format(path) in _SEPARATORS:
        return _table_cells(path, lines, reading)
    return _json_cells(path, lines, reading) if _format(path) in _JSON else lines


def _lines(path: Path, encoding: str) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise ValueError(
                        f"{path} has a line above the limit of {MAX_LINE_LENGTH:,} characters. "
                        "Break it into shorter lines."
                    )
                if "\0" in line:  # what UTF-16 and binary files look like when they do decode
                    raise ValueError(
                        f"{path} has NUL characters. If it is not {encoding.upper()} text, name "
                        "its encoding with --encoding, such as utf-16-le. If it is, remove them."
                    )
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding.upper()} text. Name its encoding with --encoding, such as "
            "--encoding cp1252 or --encoding utf-16."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None


def _table_cells(path: Path, lines: Iterator[str], reading: Reading) -> Iterator[str]:
    csv.field_size_limit(MAX_LINE_LENGTH)
    start = list(islice(lines, _SAMPLE))
    quoting: Any = csv.QUOTE_MINIMAL if reading.quotes else csv.QUOTE_NONE
    separator = _separator(path, start, reading)
    table = csv.reader(chain(start, lines), delimiter=separator, quoting=quoting, strict=True)
    rows = (row for row in table if any(map(str.strip, row)))
    try:
        header = next(rows, None)
        if header is None:
            return
        index = header.index(text_column(path, header, reading))
        lacking = spanning = 0
        for row in rows:
            if any(map(str.strip, row[len(header) :])):
                raise ValueError(
                    f"Line {table.line_num} of {path} has {len(row)} cells and the header "
                    f"{len(header)}. Quote cells that hold {separator!r}, or pass --separator."
                )
            lacking += len(row) <= index
            spanning += separator == "\t" and any("\n" in cell for cell in row)
            yield from row[index : index + 1]
    except csv.Error as error:
        raise ValueError(
            f"The quoting is broken near line {table.line_num} of {path} ({error}). If quotation "
            "marks are part of the text, pass --no_quotes."
        ) from None
    _warn_of_lacking(lacking, path, header[index])
    if spanning:  # TSV is often written with no quoting, and two stray marks would join rows
        warnings.warn(
            f"{spanning:,} row(s) of {path} span several lines between quotation marks. If those "
            "marks are part of the text, pass --no_quotes.",
            stacklevel=2,
        )


def _warn_of_lacking(rows: int, path: Path, column: str) -> None:
    if rows:
        warnings.warn(f"Skipping {rows:,} row(s) of {path} with no {column!r}.", stacklevel=2)


def _separator(path: Path, start: list[str], reading: Reading) -> str:
    """The separator with which the first line is a header that has the text column."""
    candidates = reading.separator or _SEPARATORS[_format(path)]
    filled = [(n, line) for n, line in enumerate(start, 1) if line.strip(candidates + ' "\n')]
    for number, line in filled:
        for separator in candidates:
            if _matches(next(csv.reader([line[:10_000]], delimiter=separator)), reading):
                if number == filled[0][0]:
                    return separator
                raise ValueError(
                    f"The header of {path} is on line {number}, below a title or notes. Delete "
                    "the lines above it."
                )
    if filled and candidates[0] not in filled[0][1] and set(candidates) & set(filled[0][1]):
        raise ValueError(
            f"The separator of {path} is unclear in its header, {filled[0][1].strip()!r:.80}. "
            "Pass --separator and --text_column."
        )
    return candidates[0]


def _json_cells(path: Path, lines: Iterator[str], reading: Reading) -> Iterator[str | None]:
    rows = _json_objects(path, lines)
    start = list(islice(rows, _SAMPLE))  # more than one, as writers may leave out a null
    if not start:
        return
    values = [item for _, row in start for item in row.items()]
    strings = dict.fromkeys(name for name, value in values if type(value) is str)
    named = max((_matches(row, reading) for _, row in start), key=len)
    column = text_column(path, named or list(strings), reading)
    lacking = 0
    for number, row in chain(start, rows):
        keys = [column] if column in row else _matches(row, reading)
        lacking += not keys
        cell = row[keys[0]] if keys else None
        if cell is not None and not isinstance(cell, str):
            raise ValueError(
                f"Line {number} of {path} has no text in {column!r}, but {cell!r:.60}."
            )
        yield cell and str(cell)
    _warn_of_lacking(lacking, path, column)


def _json_objects(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object that holds anything, with the number of its line."""
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line.strip() or "null", parse_int=_Number, parse_float=_Number)
        except (json.JSONDecodeError, RecursionError):
            row = line
        if row and not isinstance(row, dict):
            raise ValueError(
                f"Line {number} of {path} is not a JSON object. Write JSON Lines: one object a "
                'line, such as {"text": "..."}.'
            )
        if row and any(row.values()):
            yield number, row


class _Number(str):
    """A JSON number, as it was written."""


def _arrow_cells(path: Path, reading: Reading) -> Iterator[str | None]:
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.is_dir():
        dataset = datasets.load_from_disk(path).with_format(None)
        column = column_of(path, dataset.features, reading)
        yield from (
            cell for rows in dataset.select_columns(column).iter(256) for cell in rows[column]
        )
        return
    try:
        with pq.ParquetFile(path) as file:
            column = column_of(
                path, datasets.Features.from_arrow_schema(file.schema_arrow), reading
            )
            for batch in file.iter_batches(256, columns=[column]):
                yield from batch[column].to_pylist()
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None
