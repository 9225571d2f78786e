"""Finds held-out text among training tokens, by hashes of windows of their ids.

Ids leave out what the model cannot see, so no difference of case, spacing or layout hides a copy
from this search that the tokenizer does not keep. Memory follows the held-out text alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary

WINDOW_LENGTH = 32  # Random DNA against 50M bases has no window of 32 in common, and 73% of 16.
# A text that is shorter than a window is sought whole, where its first few ids are found.
_ANCHOR_LENGTHS = (1, 4, WINDOW_LENGTH)
_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2**64
_CHUNK = 2**15  # ids that are hashed at a time, which keeps the arrays in a processor's cache
_SKETCH_SIZE = 4096


def row_sizes(tables: Iterable[pa.Table]) -> Array:
    return _joined(pc.list_value_length(t["input_ids"]).to_numpy() for t in tables if len(t))


def text_ids(tables: Sequence[pa.Table], vocabulary: Vocabulary) -> tuple[Ragged, Array]:
    """The rows' ids less the special tokens, and where each of those stood among all the ids."""
    ids = _joined(pc.list_flatten(table["input_ids"]).to_numpy() for table in tables if len(table))
    vocabulary.check("The data", ids)
    places = np.flatnonzero(~vocabulary.is_delimiter.take(ids))
    framed = Ragged.of_sizes(row_sizes(tables))
    return Ragged(framed.subset(places).bounds, ids.take(places)), places


class HeldOutWindows:
    """Every window of the held-out texts, and whether `scan` has found it."""

    def __init__(
        self, rows: Sequence[pa.Table], vocabulary: Vocabulary, text_sizes: Iterable[Array]
    ) -> None:
        """`text_sizes` divides the rows' ids into texts, as a row of running text has several."""
        self._rows, places = text_ids(rows, vocabulary)
        texts = Ragged.of_sizes(_joined(text_sizes)).subset(places)
        lengths = np.minimum(texts.sizes, WINDOW_LENGTH)
        windows = Ragged.of_sizes(np.where(lengths > 0, texts.sizes - lengths + 1, 0))
        self._starts, self._lengths = windows.ranges(texts.starts), windows.spread(lengths)

        hashes = np.empty(len(self._starts), np.uint64)
        anchors = np.empty_like(hashes)
        anchor_lengths = _anchor_lengths(self._lengths)
        for offset, hasher in _hashers(self._rows.values):
            own = slice(*self._starts.searchsorted([offset, offset + _CHUNK]))
            starts = self._starts[own] - offset
            hashes[own] = hasher.at(starts, self._lengths[own])
            anchors[own] = hasher.at(starts, anchor_lengths[own])

        self.hashes, self._hash_of_window = np.unique(hashes, return_inverse=True)
        self.found = np.zeros(len(self.hashes), bool)
        self._filter = _Filter(self.hashes)
        self._searches = []
        for anchor_length in _ANCHOR_LENGTHS:
            if (has_it := anchor_lengths == anchor_length).any():
                self._searches.append(
                    _Search(anchors[has_it], anchor_length, self._lengths[has_it])
                )

    def scan(self, ids: Array, sketch: Sketch | None = None) -> None:
        """Note the windows that stand in these running ids, and add the ids' own to `sketch`."""
        for _, hasher in _hashers(ids):
            for _, _, which in self._matches(hasher):
                self.found[which] = True
            if sketch is not None:
                sketch.add(hasher.everywhere(WINDOW_LENGTH))

    def is_mostly_found(self) -> Array:
        """For each row, whether more than half of its ids lie in windows that were found."""
        found = self.found[self._hash_of_window]
        covered = _covered(self._starts[found], self._lengths[found], len(self._rows.values))
        return 2 * self._rows.reduce(np.add, covered.astype(np.int64)) > self._rows.sizes

    def unfound(self) -> Array:
        """The hashes of the full windows that no scan has found, to hold against a `Sketch`."""
        is_full = np.zeros(len(self.hashes), bool)
        is_full[self._hash_of_window[self._lengths == WINDOW_LENGTH]] = True
        return self.hashes[is_full & ~self.found]

    def is_repeated_in(self, rows: Ragged) -> Array:
        """For each of some consecutive rows, whether it has a window that no scan has found."""
        starts, lengths = [], []
        for offset, hasher in _hashers(rows.values):
            for at, length, which in self._matches(hasher):
                starts.append(offset + at[~self.found[which]])
                lengths.append(np.full(len(starts[-1]), length))
        covered = _covered(_joined(starts), _joined(lengths), len(rows.values))
        return rows.reduce(np.logical_or, covered)

    def _matches(self, hasher: _Hasher) -> Iterator[tuple[Array, int, Array]]:
        """For each length: where such windows stand, the length, and which of `hashes` each is."""
        for search in self._searches:
            anchored = search.filter.candidates(hasher.everywhere(search.anchor_length))
            for length in search.lengths:
                starts = anchored[: anchored.searchsorted(hasher.size - length, "right")]
                hashes = hasher.at(starts, length)
                likely = self._filter.candidates(hashes)
                starts, hashes = starts[likely], hashes[likely]
                which = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
                is_equal = self.hashes[which] == hashes
                yield starts[is_equal], length, which[is_equal]


@dataclass
class Sketch:
    """The lowest hashes of the windows that a model was trained on: a fair sample of them.

    A later run can test any window whose hash is that low. Checkpoints store these.
    """

    lowest: Array = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def load(cls, path: Path) -> Sketch:
        return cls(np.load(path))

    def save(self, path: Path) -> None:
        np.save(path, self.lowest)

    def add(self, hashes: Array) -> None:
        if len(new := self._testable(hashes)):
            self.lowest = np.union1d(self.lowest, new)[:_SKETCH_SIZE]

    def share_of(self, hashes: Array) -> float:
        """An estimate of how many of these windows were trained on. It is 0 if none is testable."""
        tested = self._testable(hashes)
        return float(np.isin(tested, self.lowest).mean()) if len(tested) else 0.0

    def _testable(self, hashes: Array) -> Array:
        return hashes[hashes <= self.lowest[-1]] if len(self.lowest) == _SKETCH_SIZE else hashes


def running_ids(tables: Iterable[pa.Table], vocabulary: Vocabulary) -> Iterator[Array]:
    """The ids of consecutive rows, in overlapping parts, as a window may span two rows."""
    tail = np.empty(0, np.int32)
    for table in filter(len, tables):
        ids = pc.list_flatten(table["input_ids"]).to_numpy()
        ids = np.concatenate([tail, ids[~vocabulary.is_delimiter.take(ids)]])
        yield ids
        tail = ids[-(WINDOW_LENGTH - 1) :]


class _Hasher:
    """A polynomial hash modulo 2**64, from running sums, so that any stretch costs the same."""

    def __init__(self, ids: Array) -> None:
        self.size = len(ids)
        powers, self._inverse_powers = _powers()
        terms = ids.astype(np.uint64)
        terms += np.uint64(1)  # or the id 0 would leave no trace
        terms *= powers[1 : self.size + 1]
        self._sums = np.zeros(self.size + 1, np.uint64)
        np.cumsum(terms, out=self._sums[1:])
        self._by_length: dict[int, Array] = {}

    def at(self, starts: Array, lengths: Array | int) -> Array:
        ends: Array = starts + lengths
        return (self._sums[ends] - self._sums[starts]) * self._inverse_powers[starts]

    def everywhere(self, length: int) -> Array:
        if length not in self._by_length:
            count = max(self.size - length + 1, 0)
            hashes = self._sums[length:] - self._sums[:count]
            hashes *= self._inverse_powers[:count]
            self._by_length[length] = hashes
        return self._by_length[length]


def _hashers(ids: Array) -> Iterator[tuple[int, _Hasher]]:
    """Each chunk's offset and hasher. A chunk also has the ids that its last window needs."""
    for offset in range(0, len(ids), _CHUNK):
        yield offset, _Hasher(ids[offset : offset + _CHUNK + WINDOW_LENGTH - 1])


@cache
def _powers() -> tuple[Array, Array]:
    """Of the base and of its inverse, from the power 0 on."""

    def of(base: int) -> Array:
        factors = np.full(_CHUNK + WINDOW_LENGTH, base, np.uint64)
        factors[0] = 1
        return np.cumprod(factors)

    return of(_BASE), of(pow(_BASE, -1, 2**64))


class _Filter:
    """Rules out most hashes that are not in a set, by one lookup of their highest bits."""

    def __init__(self, hashes: Array) -> None:
        bits = max(len(hashes).bit_length() + 3, 16)
        self._shift = np.uint64(64 - bits)
        self._table = np.zeros(2**bits, bool)
        self._table[self._slots(hashes)] = True

    def candidates(self, hashes: Array) -> Array:
        """The indices of those that may be in the set."""
        return np.flatnonzero(self._table.take(self._slots(hashes)))

    def _slots(self, hashes: Array) -> Array:
        return (hashes >> self._shift).view(np.int64)


class _Search:
    """For the windows that share an anchor's length."""

    def __init__(self, anchors: Array, anchor_length: int, lengths: Array) -> None:
        self.filter, self.anchor_length = _Filter(anchors), anchor_length
        self.lengths: list[int] = np.flatnonzero(np.bincount(lengths)).tolist()


def _anchor_lengths(lengths: Array) -> Array:
    """For each window, the longest anchor that fits it."""
    return np.take(_ANCHOR_LENGTHS, np.searchsorted(_ANCHOR_LENGTHS, lengths, "right") - 1)


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *parts])


def _covered(starts: Array, lengths: Array, size: int) -> Array:
    """Whether each position lies in one of the windows."""
    opened = np.bincount(starts, minlength=size + 1)
    closed = np.bincount(starts + lengths, minlength=size + 1)
    return np.cumsum(opened - closed)[:size] > 0
