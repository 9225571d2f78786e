"""Words and spans: runs of eligible tokens that are chosen, and treated, as a whole."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..ragged import Array, Ragged
from .draws import Draws, Purpose
from .recipe import SpanLengths


class Units(NamedTuple):
    firsts: Array  # (units,) flat position of the first token
    sizes: Array  # (units,) number of tokens
    sequences: Ragged  # of units

    def where(self, keep: Array) -> Units:
        kept = keep.nonzero()[0]
        return Units(self.firsts[kept], self.sizes[kept], self.sequences.subset(kept))

    def tokens_per_sequence(self) -> Array:
        return self.sequences.reduce(np.add, self.sizes)


def single_tokens(tokens: Ragged) -> Units:
    """Each eligible token by itself. `tokens` holds their positions, by sequence."""
    return Units(tokens.values, np.ones_like(tokens.values), tokens)


def words(tokens: Ragged, word_begins: Array) -> Units:
    heads = word_begins.take(tokens.values).nonzero()[0]
    sizes = np.diff(heads, append=len(tokens.values))
    return Units(tokens.values[heads], sizes, tokens.subset(heads))


def spans(words: Units, lengths: SpanLengths, draws: Draws) -> Units:
    """Cut every unbroken run of words into spans of random length.

    As the spans tile the text, choosing among them evenly reaches every position evenly. A run's
    last span is cut short, and joins the one before if that leaves it under the minimum.
    """
    ends = words.firsts + words.sizes
    breaks = np.zeros(len(ends) + 1, bool)
    breaks[1:-1] = words.firsts[1:] != ends[:-1]
    breaks[words.sequences.bounds] = True
    runs = Ragged(breaks.nonzero()[0])

    # No run has more spans than words, so a length is drawn for each word and the excess dropped.
    drawn = quantiles(lengths).take(draws.integers(Purpose.SPAN_LENGTH, words.sequences) >> 16)
    offsets = runs.sums_before(drawn)
    fitting = (offsets <= runs.spread(runs.sizes - lengths.shortest)).nonzero()[0]
    per_run = runs.subset(fitting)
    heads = per_run.spread(runs.starts) + offsets[fitting]

    tails = np.minimum(np.append(heads[1:], len(ends)), per_run.spread(runs.bounds[1:])) - 1
    firsts = words.firsts[heads]
    return Units(firsts, ends[tails] - firsts, words.sequences.subset(heads))


@lru_cache(maxsize=8)
def quantiles(lengths: SpanLengths) -> Array:
    """A uniform 16-bit number -> a span length."""
    weights = np.cumprod([1.0] + [1 - lengths.p] * (lengths.longest - lengths.shortest))
    cumulative = weights.cumsum()
    uniform = (np.arange(2**16) + 0.5) / 2**16
    return lengths.shortest + np.searchsorted(cumulative / cumulative[-1], uniform)
