"""Selects the rows to train and evaluate on: limits, and the mixture of sources."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import datasets
import numpy as np

from ..ragged import Array
from ..stats import FEWEST_EXAMPLES
from .census import Tally
from .overlap import Sketch
from .split import NO_SPLIT, Split, shares

# A sketch tests too few windows to tell which rows a starting model has seen, so it is all or none.
_MOST_TRAINED_BEFORE = 0.05


@dataclass(frozen=True)
class RowSelection:
    split: Split = NO_SPLIT  # what the training sources leave out
    weights: Sequence[float] | None = None  # each training source's share of the rows
    max_train: int | None = None
    max_validation: int | None = None
    checks_overlap: bool = True  # whether to leave out the scored rows that stand in training
    trained_before: Sketch | None = None  # of a starting model of ours
    # For runs that began in an earlier format:
    first_rows: float = 0.0  # the percentage of each file's rows to hold out, in place of `split`
    by_file: bool = True  # if not, a source's rows are chosen as if it were one file
    is_legacy: bool = False  # it mixes by whole epochs, and takes any share of unknown tokens


class Corpus(NamedTuple):
    train: Any  # a `datasets.Dataset`, a `RowStream` or None
    validation: datasets.Dataset | None
    by_source: Mapping[str, range]  # each source's rows in `validation`
    counts: Array | None  # (vocabulary,) how often each id occurs in training, or in its sample
    longest: int  # the tokens in the longest row
    first_rows: Mapping[str, list[int]]  # each source's, to show
    tally: Tally
    is_sampled: bool = False  # the tally is only of each source's first texts
    left_out: int = 0  # the held-out rows that are not scored, as the model trains on their text
    trained: Sketch | None = None


def fair_shares(total: int, sizes: Sequence[int]) -> list[int]:
    """As `shares`, with none above its size, and with at least one each if `total` allows."""
    if total >= sum(sizes):
        return list(sizes)
    least = np.minimum(sizes, 1 if total >= len(sizes) else 0)
    return (least + shares(total - least.sum(), sizes - least)).tolist()


def mixture(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """How many rows each source gives to the shortest epoch that leaves none out."""
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True) if weight)
    return [round(scale * weight) for weight in weights]


def spread(size: int, count: int) -> Array:
    """`count` evenly spaced numbers below `size`."""
    return (np.arange(count) * (size / max(count, 1))).astype(np.int64)


def select(rows: datasets.Dataset, indices: Array) -> datasets.Dataset:
    """Some of the rows. Nothing is written beside them, as their folder may be the user's."""
    if not len(indices):
        return rows.select(range(0))
    if (np.diff(indices) == 1).all():
        return rows.select(range(indices[0], indices[-1] + 1), keep_in_memory=True)
    return rows.select(indices, keep_in_memory=True)


def concatenated(
    parts: Sequence[tuple[str, datasets.Dataset]],
) -> tuple[datasets.Dataset | None, dict[str, range]]:
    """Named parts as one dataset, and where each lies in it."""
    filled = [(name, rows) for name, rows in parts if len(rows)]
    if not filled:
        return None, {}
    ends = np.cumsum([len(rows) for _, rows in filled]).tolist()
    spans = {n: range(end - len(rows), end) for (n, rows), end in zip(filled, ends, strict=True)}
    return datasets.concatenate_datasets([rows for _, rows in filled]), spans


def rows_to_score(is_new: Array, unfound: Array, selection: RowSelection) -> Array:
    """Whether to score each held-out row. `unfound` has the windows that training lacks."""
    before = selection.trained_before
    was_trained_on = before is not None and before.share_of(unfound) > _MOST_TRAINED_BEFORE
    are_too_few = not is_new.all() and is_new.sum() < FEWEST_EXAMPLES
    return np.zeros_like(is_new) if was_trained_on or are_too_few else is_new
