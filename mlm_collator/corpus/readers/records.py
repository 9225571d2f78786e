"""Finding values in records, which may nest lists and objects to any depth."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

Record = dict[str, Any]
Keys = tuple[str, ...]  # the way to a value: `article.body` is ("article", "body")

_LONGEST_DATE = 40  # characters, of which a fifth or more are digits
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def folded(name: str) -> str:
    return name.strip().casefold()


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """The column with this very name, or else the only one that has it in any letter case."""
    names = list(names)
    if wanted in names:
        return wanted
    alike = [name for name in names if folded(name) == folded(wanted)]
    return alike[0] if len(alike) == 1 else None


def values_at(value: Any, keys: Keys) -> Iterator[Any]:
    """What lies at `keys`, through any lists on the way. The key `*` stands for every key."""
    if isinstance(value, list) and (keys or _is_nested(value)):
        for item in value:
            yield from values_at(item, keys)
    elif not keys:
        yield value
    elif isinstance(value, dict):
        first = keys[0]
        alike = (name for name in value if folded(first) in ("*", folded(name)))
        for name in [first] if first in value else alike:
            yield from values_at(value[name], keys[1:])


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each plain value or list of plain values, and the way to it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, (*keys, name))
    elif isinstance(value, list) and _is_nested(value):
        for item in value:
            yield from leaves(item, keys)
    else:
        yield keys, value


def items_in(cells: Iterable[Any]) -> list[Any]:
    """The cells' values, with each list spread out."""
    return [item for cell in cells for item in (cell if isinstance(cell, list) else [cell])]


def prose_length(cell: Any) -> int:
    """The characters of a cell that reads as text. An id, a label, a date or a URL has none."""
    if isinstance(cell, list):
        cell = " ".join(item for item in cell if isinstance(item, str))
    if not isinstance(cell, str):
        return 0
    is_date = len(cell) <= _LONGEST_DATE and 5 * sum(map(str.isdigit, cell)) >= len(cell)
    has_words = cell.count(" ") >= 2 and cell.lower() != cell.upper() and not is_date
    is_another_script = len(cell) >= 12 and len(cell.encode(errors="replace")) > 1.5 * len(cell)
    is_sequence = len(cell) >= 30 and cell.isalpha()
    return len(cell) if has_words or is_another_script or is_sequence else 0


def _is_nested(items: list[Any]) -> bool:
    return not {dict, list}.isdisjoint(map(type, items))
