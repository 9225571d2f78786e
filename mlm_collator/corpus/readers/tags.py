"""Entity tags, as people write them: IOB, BIOES, BILOU or BMES, with the type first or last."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_PLACES = dict(zip("BIMELSUW", "BIIEESSS", strict=True))
_FORMS = (
    re.compile(r"(?P<place>[BIMELSUW])([-_](?P<type>\S+))?"),
    re.compile(r"(?P<type>\S+)[-_](?P<place>[BIMELSUW])"),
)
_OUTSIDE = ("O", "0", "_", "*")  # a zero is a common slip, and CoNLL-U Plus has the last two


class Tag(NamedTuple):
    place: str  # in its entity: B begins it, I is inside, E ends it, S is all of it, O is outside
    type: str = ""

    def __str__(self) -> str:
        return f"{self.place}-{self.type}" if self.type else self.place


@lru_cache(maxsize=4096)
def parse(tag: str) -> Tag | None:
    """None if it is no entity tag.

    >>> [str(parse(tag)) for tag in ("b-per", "PER-B", "M_LOC", "U-ORG", "O", "NOUN")]
    ['B-PER', 'B-PER', 'I-LOC', 'S-ORG', 'O', 'None']
    """
    if tag.upper() in _OUTSIDE:
        return Tag("O")
    found = next(filter(None, (form.fullmatch(tag.upper()) for form in _FORMS)), None)
    return found and Tag(_PLACES[found["place"]], found["type"] or "")


def is_plain_tag(cell: str) -> bool:
    """Whether it is an entity tag that would hardly be a word or a number."""
    tag = parse(cell)
    return cell == "O" or (tag is not None and bool(tag.type))


def mark_entities(cells: Iterable[str]) -> bool:
    """Whether all are entity tags, and some mark an entity. B, M, E and S alone divide words."""
    distinct = set(cells)
    places = {tag and tag.place for tag in map(parse, distinct)}
    return None not in places and places != {"O"} and any(map(is_plain_tag, distinct))
