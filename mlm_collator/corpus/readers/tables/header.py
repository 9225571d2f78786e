"""Where a table begins in a file, what separates its cells, and if it has a header."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..reading import Reading
from ..records import is_number

SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}  # by format, with its usual one first

_NAME = re.compile(r"(?!.*[.!?]$)[^\s,;]*( [^\s,;]+){0,3}")  # a few words, and no sentence
_LONGEST_NAME = 48  # characters


class TableStart(NamedTuple):
    above: int  # the lines above the table, such as a title
    separator: str
    has_header: bool  # if not, its first row looks like the others


def find_start(name: str, lines: list[str], separators: str, reading: Reading) -> TableStart:
    """The header is the line that has a wanted column, or else the table's first full row."""
    separators = reading.separator or separators
    filled = [(at, line) for at, line in enumerate(lines) if line.strip(separators + ' "\n')]
    if filled and (hint := re.fullmatch(r'"?sep=(.)"?[,;\s]*', filled[0][1], re.I)):  # Excel's
        filled, separators = filled[1:], reading.separator or hint[1]
    if not filled:
        return TableStart(len(lines), separators[0], True)
    places, texts = zip(*filled, strict=True)
    tables = {each: [cells_of(line, each) for line in texts] for each in separators}

    for index, at in enumerate(places):
        for separator, table in tables.items():
            if reading.has_column(header := table[index]):
                repeats = any(reading.has_column(row) for row in table[index + 1 :])
                if not any(_may_be_header(row, header, repeats) for row in table[:index]):
                    return TableStart(at, separator, True)

    shapes = {each: _shape(table, texts, each) for each, table in tables.items()}
    separator = max(shapes, key=lambda each: shapes[each].full_rows)
    first, full_rows = shapes[separator]
    rivals = [each for each in separators if each in texts[first] and shapes[each][1] == full_rows]
    if len(rivals) > 1 and rivals[0] != separators[0]:
        raise ValueError(
            f"The separator of {name} is unclear in its header, {texts[first].strip()!r:.80}. Pass "
            "--separator and --text_column."
        )
    header, *below = tables[separator][first:]
    return TableStart(places[first], separator, _is_header(header, below))


def cells_of(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=separator))


def _may_be_header(row: list[str], later: list[str], repeats: bool) -> bool:
    """Whether `later` may be a mere row below `row`, with a cell that happens to say "text"."""
    is_as_wide = len(_filled(row)) >= max(len(_filled(later)), 2)
    return is_as_wide and (repeats or all(map(str.isidentifier, _filled(row))))


class _Shape(NamedTuple):
    first: int  # the first row that is no title
    full_rows: int  # those that have the commonest number of cells


def _shape(table: list[list[str]], lines: Sequence[str], separator: str) -> _Shape:
    """A title has fewer cells than the header below it, and than most of the rows."""
    if separator == "\t":  # a quotation mark that is text would hide the tabs after it
        table = [line.split(separator) for line in lines]
    ((width, rows),) = Counter(map(len, table)).most_common(1)
    is_full = [len(row) == width and len(_filled(row)) > 1 for row in table]
    first = is_full.index(True) if any(is_full) else 0
    if rows < 3 or not _is_header(table[first], table[first + 1 :]):
        first = 0
    return _Shape(first, rows if len(table[first]) > 1 and width > 1 else 0)


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """A header has a word above a column of numbers, or else short names that no other row has."""
    are_names = True
    for at, cell in enumerate(map(str.strip, row)):
        column = _filled([other[at].strip() for other in below if at < len(other)])
        if cell and not is_number(cell) and len(column) > 1 and all(map(is_number, column)):
            return True
        is_name = len(cell) <= _LONGEST_NAME and _NAME.fullmatch(cell) and not is_number(cell)
        are_names &= not cell or bool(is_name and cell not in column)
    return are_names


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]
