"""eligibility -> units -> counts -> selection -> corruption"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..ragged import Array, Groups
from . import units
from .corruption import Replacements, Treatment, treatments
from .draws import Draws, Purpose
from .recipe import Recipe
from .selection import select_tokens, select_units


class Masked(NamedTuple):
    """The outcome of masking flat `ids`, as edits to them."""

    eligible: Array  # (positions,) whether it could have been a target
    targets: Array  # (targets,) position
    treatments: Array  # (targets,) a `Treatment`
    originals: Array  # (targets,) the id to predict
    shown: Array  # (targets,) the id that the model sees

    def inputs(self, ids: Array) -> Array:
        inputs = ids.copy()
        inputs.reshape(-1)[self.targets] = self.shown
        return inputs

    def labels(self, shape: tuple[int, ...], label_pad: int) -> Array:
        labels = np.full(shape, label_pad, np.int64)
        labels.reshape(-1)[self.targets] = self.originals
        return labels


def mask(
    ids: Array,
    eligible: Array,
    bounds: Array,
    recipe: Recipe,
    replacements: Replacements,
    *,
    salt: int,
    numbered: bool = False,
    word_begins: Array | None = None,
) -> Masked:
    """Mask the sequences `ids[bounds[s]:bounds[s + 1]]` of a flat batch, changing no argument.

    With `word_begins` the units are words, or spans of words if the recipe has span lengths.
    `salt` and `numbered` decide the randomness: see `Draws`.
    """
    if recipe.rate == 0:
        recipe = replace(recipe, at_least=0)
    if word_begins is not None:
        eligible = units.whole_words_only(eligible, word_begins)

    # From here on only eligible tokens exist, so padding cannot affect any draw.
    positions = eligible.nonzero()[0]
    tokens = Groups(positions.searchsorted(bounds))
    draws = Draws(salt, ids[eligible], tokens, numbered=numbered)

    if word_begins is None:
        selection = select_tokens(positions, tokens, recipe, draws)
        targets, treated = selection.firsts, treatments(selection, recipe, draws)
        per_sequence = selection.sequences
    else:
        candidates = units.words(positions, tokens, word_begins)
        if recipe.spans:
            candidates = units.spans(candidates, recipe.spans, draws)
        selection, sizes = select_units(candidates, recipe, draws)
        chosen = Groups.of_sizes(sizes)
        targets = chosen.ranges(selection.firsts)
        treated = chosen.spread(treatments(selection, recipe, draws))
        per_sequence = Groups.of_sizes(selection.totals)

    originals = ids.take(targets)
    shown = np.where(treated, originals, replacements.mask_id)  # Treatment.MASKED is 0
    random = (treated == Treatment.RANDOM.value).nonzero()[0]
    words = draws.words(Purpose.REPLACEMENT, per_sequence)[random]
    shown[random] = replacements.draw(originals[random], words)
    return Masked(eligible, targets, treated, originals, shown)
