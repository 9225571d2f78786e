"""CSV and TSV -> records. The loader of `datasets` would drop a cell's opening quotation mark."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from .reading import MAX_LINE_LENGTH, SAMPLE, Input, Reading, Record
from .text_column import has_column

_USUAL_NAME = re.compile(
    r"sentence|content|body|review|comment|tweet|abstract|title|question|paragraph|document|"
    r"description|message|sequence|seq|smiles|line|input_ids|\w*text"
)


def records(file: Input, separators: str) -> Iterator[Record]:
    """The rows below the header. The usual one of the `separators` comes first."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    name, reading, lines = file.name, file.reading, file.lines()
    start = list(islice(lines, SAMPLE))
    above, separator = _header_line(name, start, reading.separator or separators, reading)
    taken: list[str] = []  # the lines of the row that is being read

    def noted() -> Iterator[str]:
        for line in chain(start[above:], lines):
            taken.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if reading.quotes else csv.QUOTE_NONE
    table = csv.reader(noted(), delimiter=separator, quoting=quoting, strict=True)
    header: list[str] = []
    is_told = reading.trusts_quotes or reading.is_legacy
    try:
        for row in table:
            number = above + table.line_num - len(taken) + 1
            if not any(map(str.strip, row)):
                pass
            elif not header:
                header, spaced = row, [cell.startswith(" ") for cell in row]  # as in `id, text`
                gap = " " * any(spaced)
                needed = _cells_needed(name, header, start[above + 1 :], reading)
            else:
                if len(taken) > 1 and not is_told and _are_rows(taken, separator + gap, header):
                    _tell_of_joined_rows(name, number, len(taken), len(header))
                    is_told = True
                is_short = len(row) < needed and any(map(str.isalpha, "".join(row)))
                if is_short or any(map(str.strip, row[len(header) :])):
                    raise ValueError(
                        f"Line {number} of {name} has {len(row)} cells and the header "
                        f"{len(header)}. Quote cells that hold {separator!r} or a line break, or "
                        "pass --separator."
                    )
                if gap:
                    row = [c.removeprefix(" " * s) for c, s in zip(row, spaced, strict=False)]
                yield dict(zip(header, row, strict=False))
            taken.clear()
    except csv.Error as error:
        raise ValueError(
            f"The quoting is broken near line {above + table.line_num} of {name} ({error}). If "
            "quotation marks are part of the text, pass --no_quotes."
        ) from None


def cells_of(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=separator))


def _header_line(name: str, start: list[str], separators: str, reading: Reading) -> tuple[int, str]:
    """How many lines lie above the header, such as a title, and the header's separator."""
    filled = [(at, line) for at, line in enumerate(start) if line.strip(separators + ' "\n')]
    if filled and (hint := re.fullmatch(r'"?sep=(.)"?[,;\s]*', filled[0][1], re.I)):  # Excel's
        filled, separators = filled[1:], reading.separator or hint[1]
    for index, (at, line) in enumerate(filled):
        for separator in separators:
            if has_column(header := cells_of(line, separator), reading):
                table = [cells_of(line, separator) for _, line in filled]
                repeats = any(has_column(row, reading) for row in table[index + 1 :])
                if not any(_may_be_header(row, header, repeats) for row in table[:index]):
                    return at, separator
    at, line = filled[0] if filled else (len(start), "")
    found = [separator for separator in separators if separator in line] or [separators[0]]
    if len(found) > 1 and found[0] != separators[0]:
        raise ValueError(
            f"The separator of {name} is unclear in its header, {line.strip()!r:.80}. Pass "
            "--separator and --text_column."
        )
    return at, found[0]


def _may_be_header(row: list[str], later: list[str], repeats: bool) -> bool:
    """Whether `later` may be a mere row below `row`, with a cell that happens to say "text"."""
    names = [cell for cell in row if cell.strip()]
    is_as_wide = len(names) >= max(sum(bool(cell.strip()) for cell in later), 2)
    return is_as_wide and (repeats or all(map(str.isidentifier, names)))


def _cells_needed(name: str, header: list[str], below: list[str], reading: Reading) -> int:
    """Check the header, and say how many cells a row must have if no column was asked for."""
    places = [at for at, cell in enumerate(header) if has_column([cell], reading)]
    if len({header[at] for at in places}) < len(places):
        raise ValueError(f"{name} has several columns named {header[places[0]]!r}. Rename one.")
    if reading.column or reading.is_legacy:
        return 0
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
