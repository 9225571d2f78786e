"""What a batch's columns mean, to the collators that write them and the models that read them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np

from .ragged import Array, Ragged

Batch = Mapping[str, Array]

IGNORE_INDEX = -100  # the label that PyTorch's losses and Trainer skip
NO_WORD = -1  # stands for the None that `word_ids` has at special tokens
MAX_ROW_LENGTH = 2**20

EXAMPLE_NUMBER = "example_number"  # for each row; tells copies of an example apart in training
PACKED = "packed"  # for each row; whether every position 0 in it starts a sequence of its own
MASK_WEIGHTS = "mask_weights"  # for each token; how much to favour it as a target
LOSS_WEIGHTS = "loss_weights"  # for each token; how much its loss counts, if it is a target

# Columns that only guide the masking. A model never sees them.
GUIDE_COLUMNS = ("special_tokens_mask", "word_ids", "offset_mapping", MASK_WEIGHTS, EXAMPLE_NUMBER)
# Trainer drops what `forward` doesn't name. It must keep these in stored batches,
STORED_COLUMNS = (PACKED, LOSS_WEIGHTS)
# and these for a collator of ours.
COLLATOR_COLUMNS = (
    *("input_ids", "attention_mask", "position_ids", "labels"),
    *STORED_COLUMNS,
    *GUIDE_COLUMNS,
)


# As in "ner_tags" or "nextSentenceLabel", but neither "advantages" nor "label_mask".
_LABEL_NAME = re.compile(r"(label|(?<![a-z])tag|tags?(?![a-z]))(?!.*(mask|weight))")


def other_label_columns(names: Iterable[str]) -> list[str]:
    """Those beside `labels` that hold a head's labels, in which -100 stands for none."""
    return [name for name in names if _is_other_label_name(name)]


@cache
def _is_other_label_name(name: str) -> bool:
    return name != "labels" and bool(_LABEL_NAME.search(str(name).lower()))


def packed_sequences(batch: Batch) -> Ragged | None:
    """The sequences of a packed batch, over its flat positions. None if it is not packed.

    Version 0.1 wrote no `packed` column, so without one, positions that count from 0 decide.
    """
    if "position_ids" not in batch or batch["position_ids"].shape != batch["input_ids"].shape:
        return None
    positions = np.atleast_2d(batch["position_ids"])
    real = np.atleast_2d(batch.get("attention_mask", np.ones_like(positions))) != 0
    starts = (positions == 0) & real
    opening = (np.arange(len(real)), real.argmax(1))  # each row's first token
    if PACKED in batch:
        marked = batch[PACKED] != 0
        if not marked.any():
            return None
        starts[~marked] = False
    elif not np.array_equal(starts[opening], real[opening]):
        return None
    starts[opening] = False
    if PACKED not in batch and starts.any():
        warn_of_unmarked_packing()
    starts[:, 0] = True
    return Ragged(np.append(starts, True).nonzero()[0])


def warn_of_unmarked_packing() -> None:
    """Python shows it once, as it always comes from this line."""
    warnings.warn(
        "These position_ids count from 0 in each sequence, so the rows are taken as packed, and "
        "their sequences are kept apart. If the positions are your own, pass packed=False to "
        "MLMCollator. If the rows are packed, packed=True says so.",
        stacklevel=1,
    )
