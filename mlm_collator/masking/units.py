"""Words and spans: runs of eligible tokens that are chosen, and treated, as a whole."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..ragged import Array, Groups
from .draws import Draws, Purpose
from .recipe import SpanLengths


class Units(NamedTuple):
    firsts: Array  # (units,) flat position of the first token
    sizes: Array  # (units,) number of tokens
    sequences: Groups  # of units

    def where(self, keep: Array) -> Units:
        kept = keep.nonzero()[0]
        return Units(self.firsts[kept], self.sizes[kept], self.sequences.subset(kept))

    def tokens_per_sequence(self) -> Array:
        return self.sequences.reduce(np.add, self.sizes)


def whole_words_only(eligible: Array, begins: Array) -> Array:
    """Rule out the rest of any word that has a protected token."""
    if not (~begins[1:] & (eligible[1:] != eligible[:-1])).any():
        return eligible
    words = Groups(np.append(begins, True).nonzero()[0])
    return words.spread(words.reduce(np.logical_and, eligible))


def words(positions: Array, tokens: Groups, begins: Array) -> Units:
    """The words among the eligible tokens, which lie at `positions`."""
    heads = begins.take(positions).nonzero()[0]
    sizes = np.diff(heads, append=len(positions))
    return Units(positions[heads], sizes, tokens.subset(heads))


def spans(words: Units, lengths: SpanLengths, draws: Draws) -> Units:
    """Cut every unbroken run of words into spans of random length.

    As the spans tile the text, choosing among them evenly reaches every position evenly. A run's
    last span is cut short, and joins the one before if that leaves it under the minimum.
    """
    ends = words.firsts + words.sizes
    breaks = np.zeros(len(ends) + 1, bool)
    breaks[1:-1] = words.firsts[1:] != ends[:-1]
    breaks[words.sequences.bounds] = True
    runs = Groups(breaks.nonzero()[0])

    # No run has more spans than words, so a length is drawn for each word and the excess dropped.
    drawn = _quantiles(lengths).take(draws.words(Purpose.SPAN_LENGTH, words.sequences) >> 16)
    offsets = runs.sums_before(drawn)
    fitting = (offsets <= runs.spread(runs.sizes - lengths.shortest)).nonzero()[0]
    per_run = runs.subset(fitting)
    heads = per_run.spread(runs.starts) + offsets[fitting]

    tails = np.minimum(np.append(heads[1:], len(ends)), per_run.spread(runs.bounds[1:])) - 1
    firsts = words.firsts[heads]
    return Units(firsts, ends[tails] - firsts, words.sequences.subset(heads))


@lru_cache(maxsize=8)
def _quantiles(lengths: SpanLengths) -> Array:
    """A uniform 16-bit number -> a span length."""
    weights = np.cumprod([1.0] + [1 - lengths.p] * (lengths.longest - lengths.shortest))
    cumulative = weights.cumsum()
    uniform = (np.arange(2**16) + 0.5) / 2**16
    return lengths.shortest + np.searchsorted(cumulative / cumulative[-1], uniform)
