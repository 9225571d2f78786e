"""How many targets each sequence gets, and which.

Units are shuffled by giving each a random score, and the targets are a stretch of that order.
Single tokens are the case where every unit has size 1, which needs no full sort.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..ragged import Array, Groups
from .draws import Draws, Purpose
from .recipe import Recipe
from .units import Units

_TOP = 2.0**32 - 1  # the highest score


class Selection(NamedTuple):
    """The chosen units, with their place in a random line-up of their sequence's targets."""

    firsts: Array  # (chosen,) flat position of the first token
    ahead: Array  # (chosen,) target tokens ahead of it in the line-up
    sequences: Groups  # of chosen units
    totals: Array  # (sequences,) target tokens


def select_tokens(positions: Array, tokens: Groups, recipe: Recipe, draws: Draws) -> Selection:
    """Choose the lowest-scoring of the tokens at `positions`."""
    scores = draws.words(Purpose.ORDER, tokens)
    if recipe.exact:
        counts = _exact_counts(tokens.sizes, recipe, draws)
    else:
        counts = tokens.subset(_coins(scores, recipe.rate).nonzero()[0]).sizes
    chosen = Groups.of_sizes(_within_limits(counts, tokens.sizes, recipe))
    return Selection(positions[_lowest(scores, tokens, chosen)], chosen.ranks, chosen, chosen.sizes)


def select_units(units: Units, recipe: Recipe, draws: Draws) -> tuple[Selection, Array]:
    """Choose words or spans, long ones as often as short ones. Also returns their sizes."""
    available = units.tokens_per_sequence()
    counts = _within_limits(_exact_counts(available, recipe, draws), available, recipe)
    if recipe.at_most is not None:
        units = units.where(units.sizes <= recipe.at_most)
    if recipe.exact and recipe.spans:
        units = _every_other(units, counts, draws)

    sequences = units.sequences
    scores = draws.words(Purpose.ORDER, sequences)
    order = _sort(scores, sequences)
    sizes = units.sizes[order]
    ahead = sequences.sums_before(sizes)
    if recipe.exact:
        # Bend the shuffled units into a circle, lay an arc of `count` tokens on it at random, and
        # take those that start inside it. A start is one point, so a unit's size is of no help.
        circle = units.tokens_per_sequence()
        ahead -= sequences.spread((draws.fractions(Purpose.ARC) * circle).astype(np.int64))
        ahead += (ahead < 0) * sequences.spread(circle)
        wanted = ahead < sequences.spread(counts)
        ahead -= sequences.spread(sequences.reduce(np.minimum, ahead))
    else:
        wanted = _coins(scores[order], recipe.rate)

    wanted |= ahead < recipe.at_least
    if recipe.at_most is not None:
        wanted &= ahead + sizes <= recipe.at_most
    taken = wanted.nonzero()[0]
    chosen, sizes = sequences.subset(taken), sizes[taken]
    totals = chosen.reduce(np.add, sizes)
    return Selection(units.firsts[order[taken]], ahead[taken], chosen, totals), sizes


def _exact_counts(available: Array, recipe: Recipe, draws: Draws) -> Array:
    """The floor or the ceiling of `rate * available`, with exactly that mean."""
    return (recipe.rate * available + draws.fractions(Purpose.COUNT)).astype(np.int64)


def _coins(scores: Array, rate: float) -> Array:
    return scores < rate * 2**32


def _within_limits(counts: Array, available: Array, recipe: Recipe) -> Array:
    most = available if recipe.at_most is None else np.minimum(available, recipe.at_most)
    return np.minimum(np.maximum(counts, recipe.at_least), most)


def _every_other(spans: Units, counts: Array, draws: Draws) -> Units:
    """Keep a sequence's odd spans or its even ones, so that no two chosen spans touch.

    A half is kept with probability equal to its share of the tokens, which leaves each span's
    chance of being chosen as it was. Where a half could not supply the count, both stay.
    """
    sequences = spans.sequences
    odd = (sequences.ranks & 1).astype(bool)
    total, in_odd = spans.tokens_per_sequence(), sequences.reduce(np.add, spans.sizes * odd)
    keep_odd = draws.fractions(Purpose.PARITY) * total < in_odd
    keep_both = np.minimum(in_odd, total - in_odd) < counts
    return spans.where((odd == sequences.spread(keep_odd)) | sequences.spread(keep_both))


def _sort(scores: Array, sequences: Groups) -> Array:
    """The order that sorts each sequence by score. Scores never tie, so it is unique."""
    keys = sequences.spread(np.arange(0, len(sequences) << 32, 1 << 32))
    keys += scores
    index_bits = len(scores).bit_length()
    if len(sequences) << 32 << index_bits > 2**63:
        return keys.argsort()
    # Where a key has room to carry its index, `sort` does the work of `argsort` in far less time.
    keys <<= index_bits
    keys |= np.arange(len(keys))
    keys.sort()
    return keys & ((1 << index_bits) - 1)


def _lowest(scores: Array, sequences: Groups, chosen: Groups) -> Array:
    """The indices of the `chosen.sizes` lowest scores of each sequence, lowest first."""
    # Sort only a shortlist, long enough by four standard deviations. This never alters the result.
    listed_sizes = np.square(np.sqrt(chosen.sizes) + 2.0)
    cutoffs = (listed_sizes / np.maximum(sequences.sizes, listed_sizes) * _TOP).astype(np.uint32)
    shortlist = (scores <= sequences.spread(cutoffs)).nonzero()[0]
    listed = sequences.subset(shortlist)
    if np.count_nonzero(listed.sizes < chosen.sizes):
        shortlist, listed = np.arange(len(scores)), sequences
    return shortlist[_sort(scores[shortlist], listed)[chosen.ranges(listed.starts)]]
