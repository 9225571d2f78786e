"""SMILES files -> a record for each molecule, with its `name`, and its SMILES as `text`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from .reading import SAMPLE, Input
from .records import Record
from .tables.header import cells_of

# An atom or any other symbol: the units of Schwaller et al. 2019, "Molecular Transformer".
SMILES_UNIT = r"\[[^\]\s]{1,30}\]|Br|Cl|%\d\d|[\s\S]"
_SYMBOLS = re.compile(r"(?=.*[A-Za-z])(\[[^\]\s]+\]|Br|Cl|[BCNOSPFIbcnosp\d()=#$:/\\.+@*%<>~-])+")
_RING_BOND = re.compile(r"\[[^\]]*\]|%\((\d+)\)|%(\d\d)|(\d)")  # a digit in brackets is none
_FIRST_COLUMNS = 4  # among which a file with no header has its molecules


def has_only_smiles_symbols(text: str) -> bool:
    return bool(_SYMBOLS.fullmatch(text))


def is_smiles(text: str) -> bool:
    """Every ring and branch that it opens is closed, unlike in an id such as NSC85228."""
    if not has_only_smiles_symbols(text) or text.count("(") != text.count(")"):
        return False
    rings = Counter("".join(groups) for groups in _RING_BOND.findall(text) if any(groups))
    return not text[0].isdigit() and all(count % 2 == 0 for count in rings.values())


def records(file: Input) -> Iterator[Record]:
    """A molecule a line, perhaps beside its name and below a header."""
    lines = enumerate(map(str.strip, file.lines()), 1)
    filled = (each for each in lines if each[1].strip(',;"') and not each[1].startswith("#"))
    start = list(islice(filled, SAMPLE))
    headers = [at for at, (_, line) in enumerate(start) if _is_header(line)]
    header = start[headers[-1]][1] if headers else None
    start = start[headers[-1] + 1 :] if headers else start  # less any title above the header
    if not start:
        return

    separator = None
    if header is None:
        column = _column_of_molecules(file.name, start)
    else:
        separator = next((each for each in "\t,;" if each in header), None)
        column = ["smiles" in name.lower() for name in _cells(header, separator)].index(True)

    for number, line in chain(start, filled):
        cells = _cells(line, separator)
        molecule = cells.pop(column) if column < len(cells) else ""
        if separator is not None:  # an extension may follow it, as in `c1ccccc1 |c:1|`
            molecule = molecule.partition(" ")[0]
        is_missing = separator is not None and not molecule
        if not (is_missing or is_smiles(molecule)):
            raise ValueError(
                f"Line {number} of {file.name} holds no SMILES where the others do: {line!r:.60}. "
                "Correct or remove it."
            )
        yield {"name": " ".join(cells), "text": molecule}


def _cells(line: str, separator: str | None = None) -> list[str]:
    if separator is None:
        return re.split(r'[\s,;"]+', line.strip('"'))
    return [cell.strip() for cell in cells_of(line, separator)]


def _is_header(line: str) -> bool:
    cells = _cells(line)
    return "smiles" in line.lower() and not any(map(has_only_smiles_symbols, cells))


def _column_of_molecules(name: str, lines: list[tuple[int, str]]) -> int:
    """Of the first columns, the one in which the fewest lines have no molecule."""
    table = [_cells(line) for _, line in lines]
    misfits = [
        sum(not (at < len(cells) and is_smiles(cells[at])) for cells in table)
        for at in range(_FIRST_COLUMNS)
    ]
    if misfits.count(0) > 1:
        raise ValueError(
            f"Several columns of {name} could be its molecules. Add a header that calls one smiles."
        )
    return misfits.index(min(misfits))
