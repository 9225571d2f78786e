"""The rule for copies, and the search for held-out windows in training text.

A held-out text is a copy if more of its tokens lie in windows that training has than in none. A
window that stands in more than ten training texts is boilerplate, and counts for neither side:

    rt @ ann : where is my new card ? sent from my phone
    ------ new ------                                       3
             -------- copied --------                       7, so it is a copy
                                      --- boilerplate ---
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...ragged import Array, Ragged
from .windows import Windows

BOILERPLATE = 10  # training texts. A window that stands in more is a footer or a template.
UNTESTED = -1  # in place of the number of texts, where that is not known


class Verdict(NamedTuple):
    """For each held-out text. One that is neither a copy nor new could not be tested."""

    is_copy: Array
    is_new: Array
    new_tokens: Array  # for each of the ids, whether it lies in no window that training has

    @classmethod
    def of(cls, windows: Windows, counts: Array) -> Verdict:
        """`counts` says how many training texts have each window."""
        (starts, ends), texts = windows.spans, windows.texts

        def covered(which: Array) -> Array:
            size = len(texts.values) + 1
            opened, closed = (np.bincount(at[which], minlength=size) for at in (starts, ends))
            return np.cumsum(opened - closed)[:-1] > 0

        is_found = covered(counts > 0)
        new_tokens = covered(counts == 0) & ~is_found
        copied, new = (
            texts.subset(np.flatnonzero(tokens)).sizes
            for tokens in (is_found & ~covered(counts > BOILERPLATE), new_tokens)
        )
        lacks_a_window = windows.by_text.reduce(np.logical_or, counts == 0)
        is_found_whole = windows.by_text.reduce(np.logical_and, counts > 0)
        is_copy = (copied > new) | is_found_whole
        return cls(is_copy, (lacks_a_window | (texts.sizes == 0)) & ~is_copy, new_tokens)


class Search:
    """Counts the training texts that have each window. Memory follows the held-out text alone."""

    def __init__(self, held_out: Windows) -> None:
        self.held_out = held_out
        self._hashes, self._kinds = np.unique(held_out.hashes, return_inverse=True)
        self._counts = np.zeros(len(self._hashes), np.int64)
        # One lookup of its highest bits rules out most of the hashes that are not sought.
        self._shift = 63 - max(len(self._hashes).bit_length() + 4, 16)
        self._is_sought = np.zeros(2 ** (63 - self._shift), bool)
        self._is_sought[self._hashes >> self._shift] = True

    @property
    def counts(self) -> Array:
        """For each held-out window."""
        return self._counts[self._kinds]

    def scan(self, training: Windows) -> None:
        kinds, counts = training.count_texts(*self._matches(training))
        self._counts[kinds] += counts

    def _matches(self, other: Windows) -> tuple[Array, Array]:
        """Those of the windows that are sought, and which of `_hashes` each has."""
        likely = np.flatnonzero(self._is_sought.take(other.hashes >> self._shift))
        hashes = other.hashes[likely]
        order, kinds = hashes.argsort(), np.empty_like(likely)  # sorted, they are found sooner
        kinds[order] = self._hashes.searchsorted(hashes[order]).clip(max=len(self._hashes) - 1)
        is_equal = self._hashes[kinds] == hashes
        return likely[is_equal], kinds[is_equal]


class Guard(Search):
    """Keeps held-out texts new to a stream, which cannot be searched ahead.

    It scans a sample of the stream, to learn what is boilerplate. A later text is then a copy if it
    has most of the new tokens of a held-out text, or if such tokens make up most of it.
    """

    def __init__(self, held_out: Windows, sample: Windows) -> None:
        super().__init__(held_out)
        self.scan(sample)
        new_tokens = Verdict.of(held_out, self.counts).new_tokens
        self._new_before = Ragged.of_sizes(new_tokens.astype(np.int64)).bounds
        self._starts, self._ends = held_out.spans
        unfound = np.flatnonzero(self.counts == 0)
        sizes = np.bincount(self._kinds[unfound], minlength=len(self._hashes))
        self._by_kind = Ragged.of_sizes(sizes, unfound[self._kinds[unfound].argsort()])

    def is_copy(self, training: Windows) -> Array:
        """For each training text."""
        found, kinds = self._matches(training)
        equal = Ragged.of_sizes(self._by_kind.sizes[kinds])
        windows = self._by_kind.values[equal.ranges(self._by_kind.starts[kinds])]
        texts = equal.spread(training.text_of(found))
        order = np.lexsort((windows, texts))
        texts, starts, ends = texts[order], self._starts[windows[order]], self._ends[windows[order]]

        # Count each new token once, by ending a window where the same text's next one starts.
        ends[:-1] = np.where(texts[1:] == texts[:-1], np.minimum(ends[:-1], starts[1:]), ends[:-1])
        shared = self._new_before[ends] - self._new_before[starts]
        bounds = self.held_out.texts.bounds
        owners = bounds.searchsorted(starts, "right") - 1
        firsts = np.flatnonzero(np.diff(texts, prepend=-1) | np.diff(owners, prepend=-1))
        shared = Ragged(np.append(firsts, len(shared))).reduce(np.add, shared)
        texts, owners = texts[firsts], owners[firsts]

        smaller = np.minimum(np.diff(self._new_before[bounds])[owners], training.texts.sizes[texts])
        return np.bincount(texts[2 * shared > smaller], minlength=len(training.texts)) > 0
