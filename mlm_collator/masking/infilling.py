"""Spans that leave the text, as in T5 and BART: an exact number of tokens, and no two touching."""

from __future__ import annotations

import numpy as np

from ..ragged import Array, Ragged
from . import counts
from .draws import Draws, Purpose
from .pipeline import exactly
from .recipe import Recipe


def hide_spans(
    sequences: Ragged,
    eligible: Array,
    recipe: Recipe,
    mean_length: float,
    *,
    salt: int,
    numbers: Array | None = None,
) -> Ragged:
    """The ascending positions of each sequence's hidden tokens.

    Given how many tokens and spans there are, every arrangement is as likely as any other: the
    hidden tokens are cut at random joins, and the pieces go into random gaps among the others.
    """
    tokens = sequences.subset(eligible.nonzero()[0])
    draws = Draws(salt, Ragged(tokens.bounds, sequences.values[eligible]), numbers)
    rates = np.full(len(sequences), recipe.rate)
    hidden = Ragged.of_sizes(counts.quota(tokens.sizes, rates, recipe, draws).counts)
    spans = Ragged.of_sizes(span_counts(tokens.sizes, hidden.sizes, mean_length))

    joins = Ragged.of_sizes(np.maximum(hidden.sizes - 1, 0))
    cuts = _pick(np.maximum(spans.sizes - 1, 0), joins, draws.keys(Purpose.SPAN_LENGTH))
    opens = hidden.ranks == 0
    opens[cuts.values + cuts.spread(hidden.starts) + 1] = True
    gaps = Ragged.of_sizes(tokens.sizes - hidden.sizes + 1)
    kept_before = _pick(spans.sizes, gaps, draws.keys(Purpose.ORDER)).values

    places = hidden.ranges(tokens.starts) + kept_before[opens.cumsum() - 1]
    return Ragged(hidden.bounds, tokens.values[places])


def span_counts(tokens: Array, hidden: Array, mean_length: float) -> Array:
    """The number of spans that comes nearest to the mean length, as far as they can stay apart."""
    nearest = np.maximum(np.rint(hidden / mean_length).astype(np.int64), 1)
    return np.minimum(nearest, np.minimum(hidden, tokens - hidden + 1))


def _pick(how_many: Array, among: Ragged, keys: Array) -> Ragged:
    """For each row, the ascending ranks of some of its items."""
    total = among.bounds[-1]
    blanks = Ragged(among.bounds, np.zeros(total, np.int64))
    picked = exactly(how_many, blanks, np.ones(total, bool), salt=0, numbers=keys)
    picked.sort()
    rows = Ragged.of_sizes(how_many)
    return Ragged(rows.bounds, picked - rows.spread(among.starts))
