"""Where words begin, read from the characters on the two sides of each join between tokens.

Every token is reduced, once, to the kind of its first and last character. The exception is a
byte-level token that holds part of a character: its kind is known only beside its neighbours.
"""

from __future__ import annotations

import string
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

from ..ragged import Array, Groups

SPACE, LETTER, MARK, SOLO = range(4)  # SOLO: punctuation, and scripts written without spaces

# _BEGINS[last character of a token, first character of the next]: does a new word begin?
_BEGINS = np.array(
    [
        # SPACE LETTER MARK SOLO
        [0, 0, 0, 0],  # a lone space belongs to what follows
        [1, 0, 0, 1],  # LETTER
        [1, 0, 0, 1],  # MARK
        [1, 1, 0, 1],  # SOLO
    ],
    dtype=bool,
)

_UNSPACED_SCRIPTS = (
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan, Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x1950, 0x19FF),  # Tai Le, New Tai Lue
    (0x1A20, 0x1AAF),  # Tai Tham
    (0x2E80, 0x312F),  # CJK radicals and symbols, kana, Bopomofo
    (0x3190, 0xA4CF),  # CJK ideographs, Yi
    (0xF900, 0xFAFF),  # CJK compatibility ideographs
    (0xFF66, 0xFF9D),  # half-width katakana
    (0x20000, 0x3FFFF),  # CJK extensions
)


@cache
def _character_kinds() -> Array:
    """Code point -> kind. As in BERT, digits and non-ASCII symbols count as letters."""
    kinds = np.full(0x110000, LETTER, np.uint8)
    for first, last in _UNSPACED_SCRIPTS:
        kinds[first : last + 1] = SOLO
    categories = np.array([unicodedata.category(chr(point))[0] for point in range(0x20000)])
    for category, kind in (("P", SOLO), ("Z", SPACE), ("M", MARK)):
        kinds[np.flatnonzero(categories == category)] = kind
    kinds[list(string.punctuation.encode())] = SOLO
    kinds[list(string.whitespace.encode())] = SPACE
    kinds[[0x200C, 0x200D]] = MARK  # the zero-width non-joiner and joiner
    return kinds


def _byte_kinds(text: Array) -> tuple[Array, Array, Array]:
    """For each byte of UTF-8: its character's kind, whether it opens that character, and whether
    it belongs to no valid character."""
    decoded = text.tobytes().decode("utf-8", "surrogateescape")
    points = np.frombuffer(decoded.encode("utf-32-le", "surrogatepass"), "<u4")
    stray = (points >= 0xDC80) & (points <= 0xDCFF)
    widths = np.where(stray, 1, np.searchsorted([0, 0x80, 0x800, 0x10000], points, side="right"))
    characters = Groups.of_sizes(widths)
    kinds = characters.spread(_character_kinds()[points])
    return kinds, characters.ranks == 0, characters.spread(stray)


class Spellings:
    """A vocabulary's tokens as UTF-8 bytes, with a leading space on those that open a word."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        # A line break after each token keeps its bytes from forming a character with the next.
        self._text = np.frombuffer(b"\n".join(tokens) + b"\n", np.uint8)
        self._tokens = Groups.of_sizes(np.fromiter(map(len, tokens), np.int64) + 1)
        kinds, _, stray = _byte_kinds(self._text)
        self._first = kinds[self._tokens.starts]
        self._last = kinds[self._tokens.bounds[1:] - 2]
        has_text = self._tokens.reduce(np.logical_or, kinds != SPACE)
        self._last[has_text & (self._last == SPACE)] = SOLO  # a trailing space closes a word
        self._is_fragment = self._tokens.reduce(np.logical_or, stray)

    def word_begins(self, ids: Array, known: Array) -> Array:
        """Whether a word begins at each of the flat `ids`, given the beginnings `known` already."""
        first, last = self._first.take(ids), self._last.take(ids)
        fragments = self._is_fragment.take(ids).nonzero()[0]
        if len(fragments):
            ends_run = np.append((np.diff(fragments) > 1) | known[fragments[1:]], True)
            first[fragments], last[fragments] = self._read_together(ids[fragments], ends_run)
        begins = known.copy()
        begins[1:] |= _BEGINS.take(last[:-1] * len(_BEGINS) + first[1:])
        return begins

    def _read_together(self, ids: Array, ends_run: Array) -> tuple[Array, Array]:
        """The first and last kinds of fragments, after joining neighbours into characters."""
        lengths = self._tokens.sizes[ids] - 1
        tokens = Groups.of_sizes(lengths + ends_run)
        kinds, opens, _ = _byte_kinds(self._text[tokens.ranges(self._tokens.starts[ids])])
        first = np.where(opens[tokens.starts], kinds[tokens.starts], MARK)
        return first, kinds[tokens.starts + lengths - 1]
