"""Makes a loader that Trainer has built mask for the right step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainingArguments

from .. import private
from ..batches.arrow import FastDataset, is_plain
from ..collators.base import Collator
from ..collators.steps import Fixed, PerEpoch, Step
from ..columns import EXAMPLE_NUMBER
from ..ragged import Array
from .numbering import numbered, separate


@dataclass(frozen=True)
class _Feed:
    """A loader's `collate_fn`. It holds the user's own collator, so it follows any change to it."""

    collator: Collator
    columns: list[str] | None  # those that Trainer lets through

    def _filtered(self, rows: Any) -> Any:
        if self.columns is None:
            return rows
        return [
            {name: row[name] for name in row if name in self.columns}
            if isinstance(row, dict)
            else row
            for row in rows
        ]


@dataclass(frozen=True)
class EvaluationFeed(_Feed):
    def __call__(self, rows: Any) -> Mapping[str, Any]:
        own = self.collator.randomness
        step = (own if isinstance(own, Fixed) else Fixed(seed=0)).step()
        return self.collator.at(step)(self._filtered(rows))


@dataclass(frozen=True)
class TrainingFeed(_Feed):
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


def feed_training(loader: Any, collator: Collator, args: TrainingArguments) -> TrainingFeed | None:
    """Give the loader numbered rows and a feed, once. None if `collator` is not what it calls."""
    inner = private.torch_loader(loader)
    collate, columns = private.split_column_filter(inner.collate_fn)
    if collate is not collator:
        return collate if isinstance(collate, TrainingFeed) else None
    scheduled = bool(collator.options.rate_schedule)
    if scheduled and collator.overrides("__call__", "torch_call"):
        raise ValueError(
            "A rate schedule calls the collator's pad and mask, which would skip this "
            "subclass's __call__ or torch_call. Override those two instead."
        )
    if inner.batch_sampler is not None:
        private.set_dataset(inner, numbered(inner.dataset, args.process_index, args.world_size))
    feed = inner.collate_fn = TrainingFeed(collator, columns, PerEpoch(args.seed), scheduled)
    return feed


def feed_evaluation(loader: Any, collator: Collator) -> None:
    inner = private.torch_loader(loader)
    inner.collate_fn = EvaluationFeed(collator, private.split_column_filter(inner.collate_fn)[1])
    inner.generator = torch.Generator()  # starting a loader draws a seed; this spares dropout's


def read_arrow(loader: Any, collator: Collator) -> None:
    """Hand the collator Arrow slices, unless a subclass expects to see lists of rows."""
    inner = private.torch_loader(loader)
    if is_plain(inner.dataset) and not collator.overrides("__call__", "torch_call", "pad"):
        private.set_dataset(inner, FastDataset(inner.dataset))
