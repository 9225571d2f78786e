"""Selects the rows to train and evaluate on: limits, and the mixture of sources."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import datasets
import numpy as np

from ..ragged import Array
from .census import Census, Tally
from .copies.sketch import Sketch
from .split import NO_SPLIT, Split, shares


@dataclass(frozen=True)
class RowSelection:
    split: Split = NO_SPLIT  # what the training sources leave out
    weights: Sequence[float] | None = None  # each training source's share of the rows
    max_train: int | None = None
    max_validation: int | None = None
    checks_overlap: bool = True  # whether to leave out the scored rows that stand in training
    trained_before: Sequence[Sketch] = ()  # what earlier runs trained the model on
    held_out: Sequence[str] = ()  # the digests by which a sketch may know the held-out text
    first_rows: float = 0.0  # the percentage of each file's rows to hold out, in place of `split`


class LeftOut(NamedTuple):
    """The held-out texts that are not scored, by the reason."""

    repeated: int = 0  # the run trains on their copies
    earlier: int = 0  # the model was trained on them before
    untested: int = 0  # it may have been


class Scored(NamedTuple):
    rows: datasets.Dataset | None = None
    by_source: Mapping[str, range] = {}
    longest: int = 0
    left_out: LeftOut = LeftOut()
    is_sample: bool = False  # of the held-out rows


class Corpus(NamedTuple):
    train: Any  # a `datasets.Dataset`, a `RowStream` or None
    counts: Array | None  # (vocabulary,) how often each id occurs in training, or in its sample
    censuses: Sequence[Census]  # of each training source
    first_rows: Mapping[str, list[int]]  # each source's, to show
    tally: Tally
    trained: Sequence[Sketch]  # the last is of these rows, and a stream fills it as it is read
    scored: Scored = Scored()
    is_sampled: bool = False  # the tally is only of a sample
    columns: Sequence[str] = ()  # that were read, of sources that have any

    @property
    def validation(self) -> datasets.Dataset | None:
        return self.scored.rows

    @property
    def longest(self) -> int:
        """The tokens in the longest row."""
        return max([self.scored.longest, *(each.longest for each in self.censuses)])


def allotted(total: int, sizes: Sequence[int]) -> list[int]:
    """As `shares`, but even a small source gets enough to be judged by."""
    return np.maximum(shares(total, sizes), max(total // max(len(sizes), 50), 1)).tolist()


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
