"""Each source's part of an evaluation, which costs no further pass of the model."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from datasets import Dataset

from ...collators.base import Collator
from ...columns import IGNORE_INDEX
from ...corpus.selection import Scored
from ...evaluation.metrics import Measurement, Sums
from ...ragged import Array
from ..checkpoints.publish import public_names


def examples_by_source(scored: Scored, fixed_collator: Collator) -> dict[str, Sums]:
    """The keys and targets that each source has in a `Measurement`. Empty if there is only one.

    Logs may be published, so a source goes by its file's name, and not by its path.
    """
    if scored.rows is None or len(scored.by_source) < 2:
        return {}
    collator = copy.copy(fixed_collator)
    collator.label_pad = IGNORE_INDEX
    names = public_names(list(scored.by_source))
    return {
        names[str(Path(name))]: _examples(scored.rows.select(span, keep_in_memory=True), collator)
        for name, span in scored.by_source.items()
        if span
    }


def _examples(rows: Dataset, collator: Collator) -> Sums:
    parts = []
    for batch in map(collator, rows.iter(64)):
        zeros = np.zeros(int((batch["labels"] != IGNORE_INDEX).sum()))
        parts.append(Measurement.of_batch(batch, zeros, zeros, in_place=collator.keeps_positions))
    return Measurement.joined(parts).examples


def losses_of(part: Sums, whole: Sums) -> Array | None:
    """What `whole` measured on each example of `part`, or None if it lacks any."""
    at = whole.keys.searchsorted(part.keys).clip(max=len(whole.keys) - 1)
    if not np.array_equal(whole.keys[at], part.keys) or (whole.targets[at] < part.targets).any():
        return None
    return whole.losses[at] * part.targets / whole.targets[at]  # another source may share a row


def loss_by_source(sources: Mapping[str, Sums], whole: Measurement) -> dict[str, float]:
    found = {name: losses_of(part, whole.examples) for name, part in sources.items()}
    return {
        name: float(losses.sum() / sources[name].targets.sum())
        for name, losses in found.items()
        if losses is not None and len(losses)
    }
