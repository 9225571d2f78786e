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

from ..columns import Batch
from ..ragged import Array, Ragged
from .ids import Vocabulary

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


def has_letters_at_both_ends(text: str) -> bool:
    """Of a script that is written with spaces, so that a neighbouring letter would join it."""
    return all(_character_kinds()[ord(end)] in (LETTER, MARK) for end in (text[0], text[-1]))


def _byte_kinds(text: Array) -> tuple[Array, Array, Array]:
    """For each byte of UTF-8: its character's kind, whether it opens that character, and whether
    it belongs to no valid character."""
    decoded = text.tobytes().decode("utf-8", "surrogateescape")
    points = np.frombuffer(decoded.encode("utf-32-le", "surrogatepass"), "<u4")
    stray = (points >= 0xDC80) & (points <= 0xDCFF)
    widths = np.where(stray, 1, np.searchsorted([0, 0x80, 0x800, 0x10000], points, side="right"))
    characters = Ragged.of_sizes(widths)
    kinds = characters.spread(_character_kinds()[points])
    return kinds, characters.ranks == 0, characters.spread(stray)


class Spellings:
    """A vocabulary's tokens as UTF-8 bytes, with a leading space on those that open a word.

    `added` are the ids of tokens that were added by hand, and so match inside words too.
    """

    def __init__(self, tokens: Sequence[bytes], added: Sequence[int] = ()) -> None:
        self._added = np.array(added, np.int64)
        # A line break after each token keeps its bytes from forming a character with the next.
        self._text = np.frombuffer(b"\n".join(tokens) + b"\n", np.uint8)
        self._tokens = Ragged.of_sizes(np.fromiter(map(len, tokens), np.int64) + 1)
        kinds, _, stray = _byte_kinds(self._text)
        self._first = kinds[self._tokens.starts]
        self._last = kinds[self._tokens.bounds[1:] - 2]
        has_text = self._tokens.reduce(np.logical_or, kinds != SPACE)
        self._last[has_text & (self._last == SPACE)] = SOLO  # a trailing space closes a word
        self._is_fragment = self._tokens.reduce(np.logical_or, stray)

    def as_bytes(self) -> list[bytes]:
        return [row[:-1].tobytes() for row in Ragged(self._tokens.bounds, self._text).rows()]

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

    def joined_to_added(self, ids: Array, offsets: Array) -> list[int]:
        """The positions where a word runs on into or out of an added token, as `offsets` show.

        The tokenizer starts a word on either side of such a token, so the ids cannot show it.
        """
        added, (starts, ends) = np.isin(ids, self._added), offsets.T
        touching = (added[1:] | added[:-1]) & (starts[1:] == ends[:-1])
        kinds, joined = _character_kinds(), []
        for before in touching.nonzero()[0].tolist():
            after = before + 1
            if not self._bare(ids[after]) and starts[after] in starts[after + 1 : after + 2]:
                after += 1  # past a space that SentencePiece made up
            left, right = self._bare(ids[before]), self._bare(ids[after])
            # Offsets that are wider than a token's text have taken in a space.
            spaced = ends[after] - starts[after] > len(right)
            spaced |= added[before] and ends[before] - starts[before] > len(left)
            if spaced or not left or not right:
                continue
            if not _BEGINS[kinds[ord(left[-1])], kinds[ord(right[0])]]:
                joined.append(before + 1)
        return joined

    def _bare(self, token: int) -> str:
        start, end = self._tokens.bounds[token : token + 2]
        return self._text[start:end].tobytes().decode(errors="replace").strip()

    def _read_together(self, ids: Array, ends_run: Array) -> tuple[Array, Array]:
        """The first and last kinds of fragments, after joining neighbours into characters."""
        lengths = self._tokens.sizes[ids] - 1
        tokens = Ragged.of_sizes(np.where(ends_run, lengths + 1, lengths))  # with a line break
        kinds, opens, _ = _byte_kinds(self._text[tokens.ranges(self._tokens.starts[ids])])
        first = np.where(opens[tokens.starts], kinds[tokens.starts], MARK)
        return first, kinds[tokens.starts + lengths - 1]


def word_begins(
    batch: Batch, sequence_starts: Array, vocabulary: Vocabulary, spellings: Spellings | None
) -> Array | None:
    """Whether a word begins at each flat position. None if neither columns nor spellings tell."""
    ids = batch["input_ids"].reshape(-1)
    apart = vocabulary.is_delimiter.take(ids)
    if "attention_mask" in batch:
        apart |= batch["attention_mask"].reshape(-1) == 0
    known = apart.copy()
    known[1:] |= apart[:-1]
    known[sequence_starts] = True

    if "word_ids" in batch:
        words = batch["word_ids"].reshape(-1)
        known[1:] |= (words[1:] != words[:-1]) | (words[1:] < 0)
        return known
    if spellings is None:
        return None
    begins = spellings.word_begins(ids, known)
    if "offset_mapping" in batch:
        joined = spellings.joined_to_added(ids, batch["offset_mapping"].reshape(len(ids), 2))
        begins[joined] = known[joined]
    return begins
