"""Adapts Trainer's data loaders, so that the collator knows the epoch and each row's number."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from transformers import TrainingArguments

from .. import compat
from ..batches.arrow import FastDataset, is_plain
from ..collators.base import Collator
from ..collators.randomness import Fixed, PerEpoch, Step
from ..columns import EXAMPLE_NUMBER
from ..ragged import Array
from .batch import without_labels


@dataclass(frozen=True)
class _Collate:
    """A loader's `collate_fn`. It holds the user's own collator, so it follows any change to it."""

    collator: Collator
    columns: list[str] | None  # those that Trainer lets through

    def _filtered(self, rows: Any) -> Any:
        if self.columns is None:
            return rows
        kept = self.columns

        def filtered(row: dict[str, Any]) -> dict[str, Any]:
            return {name: row[name] for name in row if name in kept}

        return [filtered(row) if isinstance(row, dict) else row for row in rows]


class Filler(dict[str, Any]):
    """A row that only fills up a batch, and must not be scored."""


@dataclass(frozen=True)
class EvaluationCollate(_Collate):
    def __call__(self, rows: Any) -> Mapping[str, Any]:
        own = self.collator.randomness
        step = (own if isinstance(own, Fixed) else Fixed(seed=0)).step()
        batch = self.collator.at(step)(self._filtered(rows))
        fillers = [type(row) is Filler for row in rows] if type(rows) is list else []
        # Even with every token protected, a row may have labels, such as its closing token.
        if any(fillers) and len(fillers) == len(batch["labels"]):
            return without_labels(batch, torch.tensor(fillers))
        return batch


@dataclass(frozen=True)
class TrainingCollate(_Collate):
    epochs: PerEpoch
    # A worker cannot know which step will use its batch. So under a rate schedule it only pads,
    # and the trainer calls `finish`.
    pads_only: bool

    def __call__(self, fetched: Any) -> Mapping[str, Any]:
        numbers, rows = separate(fetched)
        view = self.collator.at(self._step(numbers))
        if not self.pads_only:
            return view(self._filtered(rows))
        batch = view.pad(self._filtered(rows))
        if numbers is not None and len(numbers) == len(batch["input_ids"]):
            return {EXAMPLE_NUMBER: torch.from_numpy(numbers), **batch}
        return batch

    def finish(self, batch: Mapping[str, Any], progress: float) -> Mapping[str, Any]:
        if self.pads_only:
            return self.collator.at(self._step(None)._replace(progress=progress)).mask(batch)
        if self.collator.options.rate_schedule:
            raise ValueError("A rate schedule cannot start during training. Use its phases.")
        return batch

    def _step(self, numbers: Array | None) -> Step:
        return self.epochs.step(self.collator.options.seed, 0)._replace(examples=numbers)


def set_training_collate(
    loader: Any, collator: Collator, args: TrainingArguments
) -> TrainingCollate | None:
    """Give a loader numbered rows and a `TrainingCollate`. None if it has another collator."""
    inner = compat.torch_loader(loader)
    collate, columns = compat.split_column_filter(inner.collate_fn)
    if collate is not collator:
        return collate if isinstance(collate, TrainingCollate) else None
    scheduled = bool(collator.options.rate_schedule)
    if scheduled and collator.overrides("__call__", "torch_call"):
        raise ValueError(
            "A rate schedule calls the collator's pad and mask, which would skip this "
            "subclass's __call__ or torch_call. Override those two instead."
        )
    if inner.batch_sampler is not None:
        compat.set_dataset(inner, numbered(inner.dataset, args.process_index, args.world_size))
    feed = inner.collate_fn = TrainingCollate(collator, columns, PerEpoch(args.seed), scheduled)
    return feed


def set_evaluation_collate(loader: Any, collator: Collator) -> None:
    inner = compat.torch_loader(loader)
    inner.collate_fn = EvaluationCollate(collator, compat.split_column_filter(inner.collate_fn)[1])
    inner.generator = torch.Generator()  # starting a loader draws a seed; this spares dropout's


def read_arrow(loader: Any, collator: Collator) -> None:
    """Hand the collator Arrow slices, unless a subclass expects to see lists of rows."""
    inner = compat.torch_loader(loader)
    if is_plain(inner.dataset) and not collator.overrides("__call__", "torch_call", "pad"):
        compat.set_dataset(inner, FastDataset(inner.dataset))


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
    """Split what a loader fetched into the rows' numbers, if it has them, and the rows."""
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
