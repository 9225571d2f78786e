"""Selection in which a unit's chance is proportional to its weight."""

from __future__ import annotations

import numpy as np

from ..ragged import Array, Ragged
from .counts import Quota
from .draws import Draws, Purpose
from .selection import Selection, line_up, shuffled
from .units import Units

_CERTAIN = 2**32  # chances are integers, whose sums cannot depend on the rest of the batch


def select_weighted(
    units: Units, token_weights: Array, quota: Quota, draws: Draws, *, exact: bool
) -> Selection:
    """Choose among `units`, each weighing the mean of the flat `token_weights` of its tokens.

    For exact counts the units lie on a line, each as long as its chance, and evenly spaced points
    from a random start pick them. Units of one size lie together, which keeps the number of tokens
    within one unit of the quota.
    """
    due = np.clip(quota.rates * units.tokens_per_sequence(), quota.least, quota.most)
    units, scores = shuffled(units, draws)
    sequences = units.sequences
    by_size = np.lexsort((units.sizes, sequences.spread(np.arange(len(sequences)))))
    units, scores = Units(units.firsts[by_size], units.sizes[by_size], sequences), scores[by_size]

    tokens = Ragged.of_sizes(units.sizes)
    weights = tokens.reduce(np.add, token_weights[tokens.ranges(units.firsts)]) / units.sizes
    lengths = _on_grid(chances(weights, units, due), sequences)
    if exact:
        start = (draws.fractions(Purpose.ARC) * _CERTAIN).astype(np.int64)
        edges = sequences.sums_before(lengths) + sequences.spread(start)
        wanted = edges % _CERTAIN + lengths >= _CERTAIN
    else:
        wanted = scores < lengths
    return line_up(units.where(wanted), quota)


def chances(weights: Array, units: Units, due: Array) -> Array:
    """Chances in proportion to `weights`, with which a sequence expects `due` target tokens.

    What the cap of 1 cuts off is shared among the rest, which may take more of them to the cap.
    """
    sequences, capped = units.sequences, np.zeros(len(weights), bool)
    while True:
        free = np.where(capped, 0, weights)
        heaviest = sequences.spread(sequences.reduce(np.maximum, free))
        free = np.divide(free, heaviest, out=np.zeros(len(free)), where=heaviest > 0)
        left = due - sequences.reduce(np.add, units.sizes * capped)
        total = np.maximum(sequences.reduce(np.add, units.sizes * free), 1)
        shares = free * sequences.spread(np.maximum(left, 0) / total)
        if not (over := shares > 1).any():
            return np.where(capped, 1, shares)
        capped |= over


def _on_grid(chances: Array, sequences: Ragged) -> Array:
    """Chances as integers, each carrying its rounding error on to the next so that none adds up."""
    scaled = chances * _CERTAIN
    whole = scaled.astype(np.int64)
    errors = ((scaled - whole) * _CERTAIN).astype(np.int64)
    return whole + (sequences.sums_before(errors) % _CERTAIN + errors >= _CERTAIN)
