"""Which positions may be targets."""

from __future__ import annotations

import numpy as np

from .. import kernel
from ..columns import IGNORE_INDEX, Batch
from ..ragged import Array, Ragged


def eligible(batch: Batch, maskable: Array) -> Array:
    """The positions whose id is `maskable`, and that none of the batch's columns protects."""
    if kernel.enabled:
        columns = batch.get("attention_mask"), batch.get("special_tokens_mask"), batch.get("labels")
        found = kernel.compiled.eligible(batch["input_ids"], maskable, *columns, IGNORE_INDEX)
        if found is not None:
            return found

    allowed = maskable.take(batch["input_ids"])
    if "attention_mask" in batch:
        allowed &= batch["attention_mask"] != 0
    if "special_tokens_mask" in batch:
        allowed &= batch["special_tokens_mask"] == 0
    if "labels" in batch:
        allowed &= batch["labels"] != IGNORE_INDEX
    return allowed


def whole_words_only(allowed: Array, word_begins: Array) -> Array:
    """Rule out the rest of any word that has a protected token."""
    if not (~word_begins[1:] & (allowed[1:] != allowed[:-1])).any():
        return allowed
    words = Ragged(np.append(word_begins, True).nonzero()[0])
    return words.spread(words.reduce(np.logical_and, allowed))
