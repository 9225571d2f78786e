"""Selection in which a unit's chance is proportional to its weight."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..ragged import Array, Ragged
from .counts import Quota
from .draws import Draws, Purpose
from .recipe import Recipe
from .selection import Selection, sorting_order
from .units import Units

# Weights become whole shares, whose sums are exact and so cannot depend on the rest of the batch.
_HEAVIEST = 2.0**31
_CERTAIN = 1 - 2.0**-24  # far enough from 1 that no rounding gives a unit two points
_PILE_BITS = 8  # a shuffle that deals into 256 piles is as good as a full one here, and faster


class Chances(NamedTuple):
    certain: Array  # (units,) whether its chance is 1
    shares: Array  # (units,) if not, its chance is this integer ...
    scales: Array  # (sequences,) ... times this


def select_weighted(
    units: Units, token_weights: Array, quota: Quota, recipe: Recipe, draws: Draws
) -> Selection:
    """Choose among `units`, each weighing the mean of the flat `token_weights` of its tokens.

    For exact counts the shuffled units lie on a line, each as long as its chance, and evenly spaced
    points from a random start pick them. Units of one size lie together, which keeps the number of
    tokens within one unit of what is due.
    """
    due = np.minimum(np.maximum(quota.rates * units.tokens_per_sequence(), quota.least), quota.most)
    if recipe.at_most is not None:
        units = units.where(units.sizes <= recipe.at_most)
    sequences = units.sequences
    scores = draws.integers(Purpose.ORDER, sequences)
    piles = scores >> (32 - _PILE_BITS)
    keys = (units.sizes << _PILE_BITS) | piles if recipe.exact else piles
    order = sorting_order(keys, sequences)
    units, scores = Units(units.firsts[order], units.sizes[order], sequences), scores[order]

    weights = _mean_weights(units, token_weights)
    certain, shares, scales = chances(weights, units, due)
    if recipe.exact:
        wanted = _under_points(shares, scales, draws.fractions(Purpose.ARC), sequences)
    else:  # the piles have used the top bits of the scores, and the Bernoulli draws use the rest
        wanted = (scores << _PILE_BITS) * 2.0**-32 < shares * sequences.spread(scales)
    wanted |= certain

    chosen = units.where(wanted)
    lacking = quota.least - chosen.tokens_per_sequence()
    if (lacking > 0).any():
        unchosen = np.where(wanted, 0, weights)
        chosen = units.where(wanted | _runners_up(units, unchosen, scores, lacking))
    ahead = chosen.sequences.sums_before(chosen.sizes)
    fitting = ahead + chosen.sizes <= chosen.sequences.spread(quota.most)
    chosen = chosen.where(fitting)
    return Selection(chosen, ahead[fitting], chosen.tokens_per_sequence())


def chances(weights: Array, units: Units, due: Array) -> Chances:
    """Chances in proportion to `weights`, with which a sequence expects `due` target tokens.

    What the cap of 1 cuts off is shared among the rest, which may take more of them to the cap.
    """
    sequences = units.sequences
    certain = np.zeros(len(weights), bool)
    left = due  # for the units that are not certain
    while True:
        heaviest = sequences.reduce(np.maximum, weights)
        relative = weights / sequences.spread(np.where(heaviest > 0, heaviest, 1))
        shares = (relative * _HEAVIEST).astype(np.int64)
        total = sequences.reduce(np.add, units.sizes * shares)
        scales = np.where(total > 0, np.maximum(left, 0) / np.maximum(total, 1), 0)
        if not (scales * _HEAVIEST > _CERTAIN).any():
            return Chances(certain, shares, scales)
        certain |= shares * sequences.spread(scales) > _CERTAIN
        weights = np.where(certain, 0, weights)
        left = due - units.where(certain).tokens_per_sequence()


def _mean_weights(units: Units, token_weights: Array) -> Array:
    if units.sizes.max(initial=1) == 1:
        return token_weights.take(units.firsts)
    tokens = Ragged.of_sizes(units.sizes)
    owners = tokens.spread(np.arange(len(tokens)))
    # Unlike `reduce`, this adds in plain order, which the kernel can repeat bit for bit.
    return np.bincount(owners, token_weights.take(tokens.ranges(units.firsts))) / units.sizes


def _under_points(shares: Array, scales: Array, starts: Array, sequences: Ragged) -> Array:
    """Whether a whole number falls within each unit's stretch of the line."""
    ends = (sequences.sums_before(shares) + shares) * sequences.spread(scales)
    ends += sequences.spread(starts)
    passed = ends.astype(np.int64)
    before = np.roll(passed, 1)
    before[sequences.starts[sequences.sizes > 0]] = 0
    return passed > before


def _runners_up(units: Units, weights: Array, scores: Array, lacking: Array) -> Array:
    """What fills a sequence up to its minimum: a lottery in which weight helps."""
    entered = np.flatnonzero((weights > 0) & units.sequences.spread(lacking > 0))
    entrants = units.sequences.subset(entered)
    luck = weights[entered] / (scores[entered] + 1.0)
    ranked = entered[np.lexsort((-luck, entrants.spread(np.arange(len(entrants)))))]
    winners = np.zeros(len(weights), bool)
    winners[ranked] = entrants.sums_before(units.sizes[ranked]) < entrants.spread(lacking)
    return winners
