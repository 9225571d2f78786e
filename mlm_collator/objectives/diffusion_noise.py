"""Masked diffusion: each sequence is masked to a level of its own."""

from __future__ import annotations

import numpy as np

from ..masking.corruption import Replacements
from ..masking.draws import Draws, Purpose
from ..masking.pipeline import Masked, decide
from ..masking.recipe import ALL_MASKED
from ..ragged import Array, Ragged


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
    rates = counts / np.maximum(sizes, 1)
    masks = Replacements(mask_id, np.array([mask_id]))
    masked = decide(sequences, eligible, ALL_MASKED, masks, salt=salt, numbers=numbers, rates=rates)
    return masked._replace(loss_weights=np.repeat(sizes / np.maximum(counts, 1), counts))
