"""What the model is shown at each target: the mask token, a random token, or the token itself."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..ragged import Array, Ragged
from .draws import Draws, Purpose
from .recipe import Recipe
from .selection import Selection


class Treatment(IntEnum):
    MASKED = 0
    RANDOM = 1
    KEPT = 2


class Replacements(NamedTuple):
    mask_id: int
    pool: Array  # the ids that a random replacement may be, ascending
    # For each id, its index in the pool, or the pool's size if it is not there. With this table a
    # token is never replaced by itself; without it, it can be.
    pool_index: Array | None = None

    @classmethod
    def avoiding_originals(cls, mask_id: int, pool: Array, vocab_size: int) -> Replacements:
        pool_index = np.full(vocab_size, len(pool), np.int32)
        pool_index[pool] = np.arange(len(pool))
        return cls(mask_id, pool, pool_index)

    def draw(self, originals: Array, integers: Array) -> Array:
        """A random token for each of `originals`, from one uniform 32-bit integer each."""
        size, uniform = len(self.pool), integers * 2.0**-32
        if self.pool_index is None:
            return self.pool[(uniform * size).astype(np.int64)]
        own = self.pool_index.take(originals)
        if size == 1:  # the pool's only token has nothing else to become
            return np.where(own == 0, self.mask_id, self.pool[0])
        # Draw among the others, and step over the token's own place in the pool.
        others = np.where(own < size, size - 1, size)
        picks = (uniform * others).astype(np.int64)
        return self.pool[np.where(picks < own, picks, picks + 1)]


def treatments(selection: Selection, recipe: Recipe, draws: Draws) -> Array:
    """A `Treatment` for each chosen unit, by where it lands on a dial divided into the shares.

    Independent draws land anywhere. Exact masking is systematic sampling: it spaces a sequence's
    targets evenly round the dial, so each sector catches the floor or the ceiling of its share.
    """
    chosen = selection.units.sequences
    if recipe.exact:
        dial = selection.ahead / chosen.spread(selection.totals)
        dial += chosen.spread(draws.fractions(Purpose.TREATMENT))
        dial -= np.floor(dial)
    else:
        dial = draws.integers(Purpose.TREATMENT, chosen) * 2.0**-32
    sector_ends = np.array([recipe.mask_share, recipe.mask_share + recipe.random_share])
    return sector_ends.searchsorted(dial, "right").astype(np.int8)


def shown(originals: Ragged, treated: Array, replacements: Replacements, draws: Draws) -> Array:
    """The id that the model sees at each target. `originals` has a row for each sequence."""
    ids = np.where(treated == Treatment.MASKED.value, replacements.mask_id, originals.values)
    random = (treated == Treatment.RANDOM.value).nonzero()[0]
    integers = draws.integers(Purpose.REPLACEMENT, originals)[random]
    ids[random] = replacements.draw(originals.values[random], integers)
    return ids
