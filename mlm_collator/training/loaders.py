"""Builds the data loaders of `MLMTrainer`, from those that Trainer would build."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from .. import compat
from ..batches.arrow import FastDataset
from ..collators.base import Collator
from ..columns import COLLATOR_COLUMNS
from ..compat import overriding
from . import dataloader, streaming

Loader = DataLoader[Any]


def shards_stream(trainer: Trainer, checkpoint: Path | None) -> bool:
    """Whether each rank reads its own shards. A resume reads a stream as its checkpoint did."""
    return (
        isinstance(trainer.data_collator, Collator)
        and streaming.can_shard(trainer.train_dataset, trainer.accelerator)
        and (checkpoint is None or streaming.was_sharded(checkpoint))
    )


def for_training(trainer: Trainer, build: Callable[[], Loader], checkpoint: Path | None) -> Loader:
    """Its masks depend on the seed, the epoch and the example."""
    rows = _unwrapped(trainer.train_dataset)
    if _is_shared_stream(trainer, rows) and not has_length(rows):
        rows = streaming.SharedStream(rows)
    with overriding(trainer, train_dataset=rows):
        loader = _adapted(trainer, build)
    dataloader.set_training_collate(loader, trainer.data_collator, trainer.args)
    if not shards_stream(trainer, checkpoint):
        return loader
    like, stream = compat.torch_loader(loader), trainer.train_dataset
    return streaming.ShardedStreamLoader(stream, like, trainer.args, trainer.accelerator)


def for_evaluation(trainer: Trainer, build: Callable[[Any], Loader], rows: Any) -> Loader:
    """It gives every one of `rows`, never a cached loader's. Our collators' masks are fixed."""
    args, rows = trainer.args, _unwrapped(rows)
    with overriding(args, dataloader_drop_last=False, dataloader_persistent_workers=False):
        if not isinstance(trainer.data_collator, Collator):
            return build(rows)
        if _is_shared_stream(trainer, rows):
            rows = streaming.EvenStream(rows, args.eval_batch_size * args.world_size)
        loader = _adapted(trainer, lambda: build(rows))
    dataloader.set_evaluation_collate(loader, trainer.data_collator)
    return loader


def _adapted(trainer: Trainer, build: Callable[[], Loader]) -> Loader:
    compat.keep_columns(trainer, COLLATOR_COLUMNS)
    loader = build()
    dataloader.read_arrow(loader, trainer.data_collator)
    compat.stay_on_host(loader)  # until its targets are counted
    return loader


def _is_shared_stream(trainer: Trainer, rows: object) -> bool:
    return isinstance(rows, IterableDataset) and trainer.args.world_size > 1


def _unwrapped(rows: Any) -> Any:
    """Unwrap a `FastDataset`, which Trainer's column filter and samplers do not know."""
    return rows.dataset if isinstance(rows, FastDataset) else rows
