"""Masked diffusion: each sequence is masked to a level of its own."""

from __future__ import annotations

import numpy as np

from ..ragged import Array, Ragged
from .corruption import Treatment
from .draws import Draws, Purpose
from .pipeline import Masked, exactly


def diffuse(
    sequences: Ragged, eligible: Array, mask_id: int, *, salt: int, numbers: Array | None = None
) -> Masked:
    """Mask k of a sequence's n eligible tokens, with k uniform on 1..n, and weigh each by n/k.

    The weighted sum of the losses is then an unbiased estimate of the diffusion bound.
    """
    ids, tokens = sequences.values, sequences.subset(eligible.nonzero()[0])
    draws = Draws(salt, Ragged(tokens.bounds, ids[eligible]), numbers)
    sizes = tokens.sizes
    counts = np.minimum((draws.fractions(Purpose.LEVEL) * sizes).astype(np.int64) + 1, sizes)
    targets = exactly(counts, sequences, eligible, salt=salt, numbers=numbers)
    treatments = np.full(len(targets), Treatment.MASKED, np.int8)
    weights = np.repeat(sizes / np.maximum(counts, 1), counts)
    shown = np.full(len(targets), mask_id)
    return Masked(eligible, targets, treatments, ids.take(targets), shown, weights)
