"""How many targets each sequence gets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..ragged import Array
from .draws import Draws, Purpose
from .recipe import Recipe


class Quota(NamedTuple):
    """What each sequence is due. Every field has a value for each sequence."""

    rates: Array
    least: Array  # target tokens
    most: Array
    counts: Array  # the floor or the ceiling of rate * available, with that mean; then limited


def quota(available: Array, rates: Array, recipe: Recipe, draws: Draws) -> Quota:
    """`available` is the number of tokens that each sequence can offer."""
    most = available if recipe.at_most is None else np.minimum(available, recipe.at_most)
    least = np.minimum(np.where(rates > 0, recipe.at_least, 0), most)
    counts = (rates * available + draws.fractions(Purpose.COUNT)).astype(np.int64)
    return Quota(rates, least, most, np.minimum(np.maximum(counts, least), most))
