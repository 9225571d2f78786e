"""Datasets that say which example each row is, so that copies can get masks of their own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from ..batches.arrow import FastDataset
from ..ragged import Array


class Numbered(NamedTuple):
    """A batch of rows with their numbers, or in a stream one row with its number."""

    numbers: Any
    rows: Any


def numbered(dataset: Any, rank: int, ranks: int) -> Any:
    """The dataset of a prepared loader, made to yield `Numbered` rows."""
    if isinstance(dataset, IterableDatasetShard):  # every rank reads it all, and counts alike
        dataset.dataset = NumberedStream(dataset.dataset)
        return dataset
    if isinstance(dataset, IterableDataset):
        return NumberedStream(dataset, rank, ranks)
    if isinstance(dataset, FastDataset):
        return _NumberedArrow(dataset.dataset)
    return _NumberedRows(dataset)


def separate(batch: Any) -> tuple[Array | None, Any]:
    """What a loader fetched -> the rows' numbers, if it has them, and the rows."""
    if isinstance(batch, Numbered):
        return np.asarray(batch.numbers, np.int64), batch.rows
    if isinstance(batch, list) and batch and isinstance(batch[0], Numbered):
        return np.array([each.numbers for each in batch]), [each.rows for each in batch]
    return None, batch


class _Wrapper:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


class _NumberedRows(_Wrapper, Dataset[Any]):
    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        fetch = getattr(self.dataset, "__getitems__", None)
        rows = fetch(indices) if fetch else [self.dataset[index] for index in indices]
        are_numbers = np.ndim(indices[0]) == 0 and np.asarray(indices[0]).dtype.kind in "iu"
        return Numbered(indices, rows) if are_numbers else rows


class _NumberedArrow(FastDataset):
    def __getitems__(self, indices: Sequence[int]) -> Any:
        return Numbered(indices, super().__getitems__(indices))

    def __reduce__(self) -> tuple[Any, ...]:
        return _NumberedArrow, (self.dataset,)


class NumberedStream(_Wrapper, IterableDataset[Numbered]):
    """Numbers rows by their place. Workers and ranks that read their own parts take turns."""

    def __init__(self, stream: Any, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(stream)
        self.rank, self.ranks = rank, ranks

    def __iter__(self) -> Iterator[Numbered]:
        worker = get_worker_info()
        reader, readers = (worker.id, worker.num_workers) if worker else (0, 1)
        for place, row in enumerate(self.dataset):
            yield Numbered((place * readers + reader) * self.ranks + self.rank, row)
