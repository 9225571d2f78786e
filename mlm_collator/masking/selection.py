"""Which units become targets.

Units are shuffled by giving each a random score, and the targets are a stretch of that order.
Single tokens are the case where every unit has size 1, which needs no full sort.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..ragged import Array, Ragged
from .counts import Quota
from .draws import Draws, Purpose
from .recipe import Recipe
from .units import Units

_TOP = 2.0**32 - 1  # the highest score


class Selection(NamedTuple):
    """The chosen units, in a random line-up of each sequence's targets."""

    units: Units
    ahead: Array  # (units,) target tokens ahead of it in the line-up
    totals: Array  # (sequences,) target tokens


def select_tokens(tokens: Ragged, quota: Quota, recipe: Recipe, draws: Draws) -> Selection:
    """Choose the lowest-scoring of `tokens`, which holds their positions."""
    scores, counts = draws.integers(Purpose.ORDER, tokens), quota.counts
    if not recipe.exact:
        heads = tokens.subset(_bernoulli(scores, tokens, quota).nonzero()[0]).sizes
        counts = np.minimum(np.maximum(heads, quota.least), quota.most)
    chosen = Ragged.of_sizes(counts)
    firsts = tokens.values[lowest(scores, tokens, chosen)]
    return Selection(Units(firsts, np.ones_like(firsts), chosen), chosen.ranks, counts)


def select_units(units: Units, quota: Quota, recipe: Recipe, draws: Draws) -> Selection:
    """Choose words or spans, long ones as often as short ones."""
    if recipe.at_most is not None:
        units = units.where(units.sizes <= recipe.at_most)
    if recipe.exact and recipe.spans:
        units = _every_other(units, quota.counts, draws)

    sequences = units.sequences
    scores = draws.integers(Purpose.ORDER, sequences)
    order = sorting_order(scores, sequences)
    units, scores = Units(units.firsts[order], units.sizes[order], sequences), scores[order]
    if recipe.exact:
        around = _around_a_circle(units, draws)
        wanted = around < sequences.spread(quota.counts)
        ahead = around - sequences.spread(sequences.reduce(np.minimum, around))
    else:
        wanted, ahead = _bernoulli(scores, sequences, quota), sequences.sums_before(units.sizes)

    wanted |= ahead < sequences.spread(quota.least)
    if recipe.at_most is not None:
        wanted &= ahead + units.sizes <= recipe.at_most
    chosen = units.where(wanted)
    return Selection(chosen, ahead[wanted], chosen.tokens_per_sequence())


def _bernoulli(scores: Array, sequences: Ragged, quota: Quota) -> Array:
    return scores < sequences.spread(quota.rates * 2**32)


def _around_a_circle(units: Units, draws: Draws) -> Array:
    """Lay a sequence's units round a circle, and give each one's distance from a random point.

    Those that start within so many tokens are chosen, so long and short ones are equally likely.
    """
    sequences, circumference = units.sequences, units.tokens_per_sequence()
    origin = (draws.fractions(Purpose.ARC) * circumference).astype(np.int64)
    distances = sequences.sums_before(units.sizes) - sequences.spread(origin)
    return np.where(distances < 0, distances + sequences.spread(circumference), distances)


def _every_other(spans: Units, counts: Array, draws: Draws) -> Units:
    """Keep a sequence's odd spans or its even ones, so that no two chosen spans touch.

    A half is kept with probability equal to its share of the tokens, which leaves each span's
    chance of being chosen as it was. Where a half could not supply the count, both stay.
    """
    sequences = spans.sequences
    odd = sequences.ranks % 2 == 1
    total = spans.tokens_per_sequence()
    in_odd = sequences.reduce(np.add, np.where(odd, spans.sizes, 0))
    keep_odd = draws.fractions(Purpose.PARITY) * total < in_odd
    keep_both = np.minimum(in_odd, total - in_odd) < counts
    return spans.where((odd == sequences.spread(keep_odd)) | sequences.spread(keep_both))


def sorting_order(scores: Array, sequences: Ragged) -> Array:
    """The order that sorts each sequence by its 32-bit scores, and leaves ties as they are."""
    keys = sequences.spread(np.arange(len(sequences)) << 32)  # the sequence, and then the score
    keys += scores
    index_bits = len(scores).bit_length()
    if len(sequences) << 32 << index_bits > 2**63:
        return keys.argsort(kind="stable")
    # Where a key has room to carry its index, `sort` does the work of `argsort` in far less time.
    keys <<= index_bits
    keys |= np.arange(len(keys))
    keys.sort()
    return keys & ((1 << index_bits) - 1)


def lowest(scores: Array, sequences: Ragged, chosen: Ragged) -> Array:
    """The indices of the `chosen.sizes` lowest scores of each sequence, lowest first."""
    # Sort only a shortlist, long enough by four standard deviations. This never alters the result.
    listed_sizes = np.square(np.sqrt(chosen.sizes) + 2.0)
    cutoffs = (listed_sizes / np.maximum(sequences.sizes, listed_sizes) * _TOP).astype(np.uint32)
    shortlist = (scores <= sequences.spread(cutoffs)).nonzero()[0]
    listed = sequences.subset(shortlist)
    if np.count_nonzero(listed.sizes < chosen.sizes):
        shortlist, listed = np.arange(len(scores)), sequences
    order = sorting_order(scores[shortlist], listed)
    return shortlist[order[chosen.ranges(listed.starts)]]
