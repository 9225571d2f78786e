"""CSV and TSV -> records. The loader of `datasets` would drop a cell's opening quotation mark."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any, NamedTuple

from ..reading import MAX_LINE_LENGTH, SAMPLE, Input, Reading
from ..records import Record
from .header import find_start

_USUAL_NAME = re.compile(
    r"sentence|content|body|review|comment|tweet|abstract|title|question|paragraph|document|"
    r"description|message|sequence|seq|smiles|line|input_ids|\w*text"
)


def records(file: Input, separators: str) -> Iterator[Record]:
    """The rows below the header. The usual one of the `separators` comes first."""
    name, reading, lines = file.name, file.reading, file.lines()
    start = list(islice(lines, SAMPLE))
    above, separator, has_header = find_start(name, start, separators, reading)
    rows = _rows(file, chain(start[above:], lines), separator, first_number=above + 1)
    if (first := next(rows, None)) is None:
        return
    is_numbered = reading.numbers_columns and not has_header
    if is_numbered:
        header, needed = [str(at + 1) for at in range(len(first.cells))], len(first.cells)
        rows = chain([first], rows)
    else:
        header = first.cells
        needed = _cells_needed(name, header, start[above + 1 :], reading, has_header=has_header)
    spaced = [cell.startswith(" ") for cell in header]  # as in `id, text`
    full_separator = f"{separator} " if any(spaced) else separator
    names = _distinct(header)

    may_join_rows = reading.trusts_quotes
    for number, cells, own_lines in rows:
        if not cells and len(header) > 1:  # an empty line, which is a row only of one column
            continue
        is_suspect = len(own_lines) > 1 and not may_join_rows
        if is_suspect and _are_rows(own_lines, full_separator, header):
            _tell_of_joined_rows(name, number, len(own_lines), len(header))
            may_join_rows = True
        is_short = len(cells) < needed and any(map(str.isalpha, "".join(cells)))
        may_be_long = is_numbered and separator == "\t"  # as where some rows of STS-B have a note
        if is_short or (not may_be_long and any(map(str.strip, cells[len(header) :]))):
            raise ValueError(
                f"Line {number} of {name} has {len(cells)} cells and the header {len(header)}. "
                f"Quote cells that hold {separator!r} or a line break, or pass --separator."
            )
        if any(spaced):
            pairs = zip(cells, spaced, strict=False)
            cells = [cell.removeprefix(" ") if has_space else cell for cell, has_space in pairs]
        yield dict(zip(names, cells, strict=False))


class _Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]
    lines: list[str]


def _rows(file: Input, lines: Iterator[str], separator: str, first_number: int) -> Iterator[_Row]:
    """Those that are not blank, unless they are asked for too."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    taken: list[str] = []  # the lines of the row that is being read

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if file.reading.quotes else csv.QUOTE_NONE
    number = first_number
    try:
        for cells in csv.reader(noted(), delimiter=separator, quoting=quoting, strict=True):
            if file.reading.keeps_blanks or any(map(str.strip, cells)):
                yield _Row(number, cells, taken)
            number += len(taken)
            taken = []
    except csv.Error as error:
        raise ValueError(
            f"The quoting is broken near line {number + len(taken) - 1} of {file.name} ({error}). "
            "If quotation marks are part of the text, pass --no_quotes."
        ) from None


def _distinct(header: list[str]) -> list[str]:
    """As pandas names them: the second `score` is `score.1`."""
    names: list[str] = []
    for cell in header:
        candidates = chain([cell], (f"{cell}.{number}" for number in count(1)))
        names.append(next(name for name in candidates if name not in names))
    return names


def _cells_needed(
    name: str, header: list[str], below: list[str], reading: Reading, *, has_header: bool
) -> int:
    """Check the header, and say how many cells a row must have if no column was asked for."""
    places = [at for at, cell in enumerate(header) if reading.has_column([cell])]
    if len({header[at] for at in places}) < len(places):
        raise ValueError(f"{name} has several columns named {header[places[0]]!r}. Rename one.")
    if reading.column or reading.header_names:
        return 0
    if len(header) > 1 and not has_header:
        raise ValueError(
            f"{name} has no column named 'text', and {header!r:.200} seems to be its first row. If "
            "so, add a header above it. If not, pass --text_column NAME [NAME ...]."
        )
    title = header[0].strip()
    stands_out = title.isidentifier() and title.islower() and " " in "".join(below)
    if len(header) == 1 and not (stands_out or _USUAL_NAME.fullmatch(title.lower())):
        raise ValueError(
            f"{name} has no column named 'text', and {title!r:.60} may be its first text. If that "
            "is a header, name it with --text_column. If the file has none, pass --format text."
        )
    return places[0] + 1 if places else 0


def _are_rows(lines: list[str], separator: str, header: list[str]) -> bool:
    """Whether each line has a row's cells. A comma of prose, unlike theirs, has a space after."""
    between = re.escape(separator) + ("(?! )" if separator in ",;" else "")
    counts = {len(re.findall(between, line)) for line in lines if line.strip()}
    return counts == {len(header) - 1} or len(header) == 1


def _tell_of_joined_rows(name: str, number: int, lines: int, width: int) -> None:
    message = (
        f"Quotation marks make a row of {name} span several lines, from line {number} to line "
        f"{number + lines - 1}. If they are part of the text, pass --no_quotes. If they quote one "
        "cell, pass --quotes."
    )
    if width > 1:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)  # no other cell gets into the text, and none is lost
