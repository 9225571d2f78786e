"""Lines of plain text, CSV, JSON or FASTA -> their cells, or an error that names the remedy.

`datasets` has loaders for these, but they change text in silence: its JSON loader rewrites dates,
and its CSV loader drops the quotation marks of a cell that opens with one. Nor can they start in
the middle of a file, which a stream needs in order to be shared out and resumed.
"""

from __future__ import annotations

import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

MAX_LINE_LENGTH = 2**27  # characters
SAMPLE = 20  # rows in which to look for the columns


@dataclass(frozen=True)
class Reading:
    encoding: str = "utf-8"
    column: str | None = None
    separator: str | None = None
    quotes: bool = True
    sample_by: str = "line"  # or "paragraph" or "document": what a text is, in plain text
    indentation: bool = True  # whether a text keeps the spaces that it opens with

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

    @property
    def description(self) -> str:
        """Part of the corpus digest that checkpoints store, so keep this text as it is."""
        return (
            f"Reading(encoding={self.encoding!r}, column={self.column!r}, "
            f"separator={self.separator!r}, quotes={self.quotes!r}, "
            f"sample_by={self.sample_by!r}, indentation={self.indentation!r})"
        )


def tidy(cells: Iterable[str | None], reading: Reading) -> Iterator[str]:
    """Drop null and blank cells, and strip what an editor may have added to the others."""
    for cell in cells:
        if cell and (text := cell.removeprefix("\ufeff").rstrip()):
            start = len(text) - len(text.lstrip())
            if start and reading.indentation:
                start = text.rfind("\n", 0, start) + 1
            yield text[start:].replace("\r\n", "\n")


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


def _matches(names: Iterable[str], reading: Reading) -> list[str]:
    wanted = (reading.column or "text").casefold()
    return [name for name in names if name.strip().casefold() == wanted]


def plain_cells(lines: Iterator[str], reading: Reading) -> Iterable[str]:
    if reading.sample_by == "document":
        return ["".join(lines)]
    if reading.sample_by == "paragraph":
        return ("".join(paragraph) for _, paragraph in groupby(lines, str.isspace))
    return lines


def fasta_cells(path: str, lines: Iterator[str]) -> Iterator[str]:
    """Each record's sequence, without its header, comments and line breaks."""
    filled = (line for line in map(str.strip, lines) if line and line[0] != ";")
    if not next(filled, ">").startswith(">"):
        raise ValueError(
            f"{path} does not open with a FASTA header, such as >name. If it holds a sequence a "
            "line, give it the ending .txt."
        )
    for is_header, group in groupby(filled, lambda line: line[0] == ">"):
        if not is_header:
            yield "".join("".join(group).split())


def table_cells(
    path: str, lines: Iterator[str], separators: str, reading: Reading
) -> Iterator[str]:
    csv.field_size_limit(MAX_LINE_LENGTH)
    start = list(islice(lines, SAMPLE))
    quoting: Any = csv.QUOTE_MINIMAL if reading.quotes else csv.QUOTE_NONE
    separator = _separator(path, start, reading.separator or separators, reading)
    table = csv.reader(chain(start, lines), delimiter=separator, quoting=quoting, strict=True)
    rows = (row for row in table if any(map(str.strip, row)))
    try:
        header = next(rows, None)
        if header is None:
            return
        index = header.index(text_column(path, header, reading))
        gap = " " if header[index].startswith(" ") else ""  # as in `id, text`
        lacking = spanning = 0
        for row in rows:
            if any(map(str.strip, row[len(header) :])):
                raise ValueError(
                    f"Line {table.line_num} of {path} has {len(row)} cells and the header "
                    f"{len(header)}. Quote cells that hold {separator!r}, or pass --separator."
                )
            lacking += len(row) <= index
            spanning += separator == "\t" and any("\n" in cell for cell in row)
            yield from (cell.removeprefix(gap) for cell in row[index : index + 1])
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


def _warn_of_lacking(rows: int, path: str, column: str) -> None:
    if rows:
        warnings.warn(f"Skipping {rows:,} row(s) of {path} with no {column!r}.", stacklevel=2)


def _separator(path: str, start: list[str], candidates: str, reading: Reading) -> str:
    """The separator with which the first line is a header that has the text column."""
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


class _Number(str):
    """A JSON number, as it was written."""


_JSON = json.JSONDecoder(parse_int=_Number, parse_float=_Number)
_SURROGATE = re.compile("[\ud800-\udfff]")
JsonRow = tuple[str, dict[str, Any]]  # where it stands, such as "Line 3", and the object


def json_rows(path: str, lines: Iterator[str]) -> Iterator[JsonRow]:
    """Each object that holds anything, whether the file is one array or has an object a line."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
    for number, line in filled:
        if line.lstrip().startswith("["):
            yield from _array_rows(path, "\n" * (number - 1) + line + "".join(lines))
        else:
            yield from _line_rows(path, chain([(number, line)], filled))


def _line_rows(path: str, lines: Iterator[tuple[int, str]]) -> Iterator[JsonRow]:
    for number, line in lines:
        try:
            row = _JSON.decode(line.strip() or "null")
        except (json.JSONDecodeError, RecursionError):
            row = line
        if row and not isinstance(row, dict):
            raise ValueError(
                f"Line {number} of {path} is not a JSON object. Write one array of objects, or "
                'JSON Lines: one object a line, such as {"text": "..."}.'
            )
        if row and any(row.values()):
            yield f"Line {number}", row


def _array_rows(path: str, text: str) -> Iterator[JsonRow]:
    try:
        items = _JSON.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not one whole JSON array ({error}).") from None
    for number, item in enumerate(items, 1):
        row = item if isinstance(item, dict) else {"text": item}
        if any(row.values()):
            yield f"Item {number}", row


def json_column(path: str, start: list[JsonRow], reading: Reading) -> str:
    """The key of the text. It takes several rows to tell, as writers may leave out a null."""
    values = [item for _, row in start for item in row.items()]
    strings = dict.fromkeys(name for name, value in values if type(value) is str)
    named = max((_matches(row, reading) for _, row in start), key=len)
    return text_column(path, named or list(strings), reading)


def json_cells(
    path: str, rows: Iterable[JsonRow], column: str, reading: Reading
) -> Iterator[str | None]:
    lacking = 0
    for place, row in rows:
        keys = [column] if column in row else _matches(row, reading)
        lacking += not keys
        cell = row[keys[0]] if keys else None
        if cell is not None and not isinstance(cell, str):
            raise ValueError(f"{place} of {path} has no text in {column!r}, but {cell!r:.60}.")
        if cell and not cell.isascii() and (half := _SURROGATE.search(cell)):
            raise ValueError(f"{place} of {path} has half a character, {half[0]!a}. Remove it.")
        yield cell and str(cell)
    _warn_of_lacking(lacking, path, column)
