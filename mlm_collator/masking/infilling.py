"""Spans that leave the text, as in T5 and BART: an exact number of tokens, and no two touching."""

from __future__ import annotations

import numpy as np

from .. import kernel
from ..ragged import Array, Ragged
from . import counts
from .draws import Draws, Purpose
from .pipeline import GONE
from .recipe import Recipe
from .selection import lowest


def hide_spans(
    sequences: Ragged,
    eligible: Array,
    rate: float,
    mean_length: float,
    *,
    salt: int,
    numbers: Array | None = None,
) -> Ragged:
    """The ascending positions of each sequence's hidden tokens.

    Given how many tokens and spans there are, every arrangement is as likely as any other: the
    hidden tokens are cut at random joins, and the pieces go into random gaps among the others.
    """
    if kernel.enabled:
        arguments = eligible, rate, mean_length, salt, numbers
        if found := kernel.compiled.hide_spans(sequences.bounds, sequences.values, *arguments):
            return Ragged(*found)

    tokens = sequences.subset(eligible.nonzero()[0])
    draws = Draws(salt, Ragged(tokens.bounds, sequences.values[eligible]), numbers)
    rates, recipe = np.full(len(sequences), rate), Recipe(rate, 1.0, 0.0, exact=True)
    hidden = Ragged.of_sizes(counts.quota(tokens.sizes, rates, recipe, draws).counts)
    spans = span_counts(tokens.sizes, hidden.sizes, mean_length)

    joins, gaps = np.maximum(hidden.sizes - 1, 0), tokens.sizes - hidden.sizes + 1
    cuts = _pick(np.maximum(spans - 1, 0), joins, draws, Purpose.SPAN_LENGTH)
    opens = hidden.ranks == 0
    opens[cuts.values + cuts.spread(hidden.starts) + 1] = True
    kept_before = _pick(spans, gaps, draws, Purpose.ORDER).values

    places = hidden.ranges(tokens.starts) + kept_before[opens.cumsum() - 1]
    return Ragged(hidden.bounds, tokens.values[places])


def span_counts(tokens: Array, hidden: Array, mean_length: float) -> Array:
    """The number of spans that comes nearest to the mean length, as far as they can stay apart."""
    nearest = np.maximum(np.rint(hidden / mean_length).astype(np.int64), 1)
    return np.minimum(nearest, np.minimum(hidden, tokens - hidden + 1))


def _pick(how_many: Array, out_of: Array, draws: Draws, purpose: Purpose) -> Ragged:
    """For each sequence, some of the numbers below `out_of`, ascending."""
    items, picks = Ragged.of_sizes(out_of), Ragged.of_sizes(how_many)
    picked = np.sort(lowest(draws.integers(purpose, items), items, picks))
    return Ragged(picks.bounds, picked - picks.spread(items.starts))


def splice(ids: Array, real: Array, targets: Array, shown: Array) -> Ragged:
    """The `real` ids of each padded row, with each target as it is shown, or else `GONE`."""
    if kernel.enabled and (found := kernel.compiled.splice(ids, real, targets, shown, GONE)):
        return Ragged(*found)
    edited = ids.copy()
    edited.reshape(-1)[targets] = shown
    kept = real & (edited != GONE)
    return Ragged.of_sizes(np.count_nonzero(kept, axis=1), edited[kept])
