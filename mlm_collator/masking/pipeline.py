"""eligibility -> units -> counts -> selection -> corruption"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .. import kernel
from ..ragged import Array, Ragged
from . import corruption, counts, eligibility, units
from .corruption import Replacements
from .draws import Draws
from .recipe import Recipe
from .selection import select_tokens, select_units
from .weighting import select_weighted

GONE = -1  # shown in place of a token that leaves the inputs


class Insertions(NamedTuple):
    """Tokens that the model sees beside the text's own, in the order in which it sees them."""

    sequences: Array
    positions: Array  # that it stands before
    ids: Array


class Masked(NamedTuple):
    """The outcome of masking flat `ids`, as edits to them."""

    eligible: Array  # (positions,) whether it could have been a target
    targets: Array  # (targets,) position
    treatments: Array  # (targets,) a `Treatment`
    originals: Array  # (targets,) the id to predict
    shown: Array  # (targets,) the id that the model sees
    loss_weights: Array | None = None  # (targets,) if the targets do not count alike
    # Only span corruption has these:
    denoisers: Array | None = None  # (sequences,) the index of the one that it drew
    order: Array | None = None  # (positions,) of the shuffled ids, in which all positions count
    inserted: Insertions | None = None

    def shuffled(self, ids: Array) -> Array:
        return ids if self.order is None else ids.take(self.order).reshape(ids.shape)

    def inputs(self, ids: Array) -> Array:
        """With a value for each position, and so without what is `inserted`."""
        inputs = self.shuffled(ids).copy()
        inputs.reshape(-1)[self.targets] = self.shown
        return inputs

    def labels(self, shape: tuple[int, ...], label_pad: int) -> Array:
        labels = np.full(shape, label_pad, np.int64)
        labels.reshape(-1)[self.targets] = self.originals
        return labels

    def overwrite(self, ids: Array, label_pad: int) -> Array:
        """Turn contiguous `ids` into the inputs, in place, and return the labels."""
        if kernel.enabled:
            edits = self.targets, self.originals, self.shown
            if (labels := kernel.compiled.write_out(ids, *edits, label_pad)) is not None:
                return labels
        ids.reshape(-1)[self.targets] = self.shown
        return self.labels(ids.shape, label_pad)


def decide(
    sequences: Ragged,
    eligible: Array,
    recipe: Recipe,
    replacements: Replacements,
    *,
    salt: int,
    numbers: Array | None = None,
    rates: Array | None = None,
    word_begins: Array | None = None,
    weights: Array | None = None,
) -> Masked:
    """Choose and corrupt the targets among `sequences` of ids, changing no argument.

    Args:
        eligible: For each position, whether it may be a target.
        salt: Decides the randomness, together with each sequence's tokens and number.
        numbers: For each sequence, a number that tells it from its copies.
        rates: For each sequence, a rate in place of the recipe's.
        word_begins: For each position, whether a word begins. The units are then words, or spans
            of words if the recipe has span lengths.
        weights: For each position, how much to favour it: a finite float64 of at least 0.
    """
    if word_begins is not None:
        eligible = eligibility.whole_words_only(eligible, word_begins)

    # The kernel does the rest of this function, bit for bit. MLM_COLLATOR_KERNEL=0 turns it off.
    if kernel.enabled:
        edits = kernel.compiled.decide(
            sequences.bounds,
            sequences.values,
            eligible,
            recipe,
            replacements,
            salt,
            numbers,
            rates,
            word_begins,
            None if recipe.spans is None else units.quantiles(recipe.spans),
            weights,
        )
        if edits is not None:
            return Masked(eligible, *edits)

    # From here on only eligible tokens exist, so padding cannot affect any draw.
    ids = sequences.values
    tokens = sequences.subset(eligible.nonzero()[0])
    draws = Draws(salt, Ragged(tokens.bounds, ids[eligible]), numbers)

    candidates = None if word_begins is None else units.words(tokens, word_begins)
    if candidates and recipe.spans:
        candidates = units.spans(candidates, recipe.spans, draws)

    available = candidates.tokens_per_sequence() if candidates else tokens.sizes
    rates = np.full(len(sequences), recipe.rate) if rates is None else rates
    quota = counts.quota(available, rates, recipe, draws)

    if weights is not None:
        candidates = candidates or units.single_tokens(tokens)
        selection = select_weighted(candidates, weights, quota, recipe, draws)
    elif candidates:
        selection = select_units(candidates, quota, recipe, draws)
    else:
        selection = select_tokens(tokens, quota, recipe, draws)

    targets = selection.units.firsts
    treated = corruption.treatments(selection, recipe, draws)
    if candidates:  # from units to their tokens
        chosen = Ragged.of_sizes(selection.units.sizes)
        targets, treated = chosen.ranges(targets), chosen.spread(treated)
    originals = Ragged.of_sizes(selection.totals, ids.take(targets))
    shown = corruption.shown(originals, treated, replacements, draws)
    return Masked(eligible, targets, treated, originals.values, shown)
