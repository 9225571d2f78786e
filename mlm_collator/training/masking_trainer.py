"""The half of `MLMTrainer` that feeds the model: masks that repeat, and streams that resume."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint, has_length

from .. import compat
from ..batches.arrow import FastDataset
from ..collators.base import Collator
from ..columns import COLLATOR_COLUMNS, STORED_COLUMNS
from ..compat import overriding
from ..hub.collators import settings_of
from ..hub.settings import save_settings
from . import dataloader, streaming
from .callback import EpochCallback, MaskingCallback


class MaskingTrainer(Trainer):
    """Tells a collator of ours which step it serves, and saves it with the model."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.data_collator, "mlm", True) is False:
            raise ValueError("MLMTrainer needs mlm=True. Train a causal model with Trainer.")
        self._rate: float | None = None  # of the latest step, under a schedule
        self._epochs = EpochCallback()
        self.add_callback(self._epochs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()  # again for each trial of a search
        if self.accelerator.dataloader_config.dispatch_batches is None:
            self.accelerator.dataloader_config.dispatch_batches = False  # it needs equal widths

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.remove_callback(MaskingCallback)  # its work is done here, and its limits do not apply
        self._epochs.collator = self._collator
        self._epochs.checkpoint = self._checkpoint_of_the_data(resume_from_checkpoint)
        # A sharded stream finds its own position, so Trainer must skip nothing.
        without_skipping = overriding(self.args, ignore_data_skip=True)
        with without_skipping if self._shards_stream() else nullcontext():
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _checkpoint_of_the_data(self, resume: str | bool | None) -> Path | None:
        """The checkpoint from whose place in the data the run goes on."""
        found = get_last_checkpoint(self.args.output_dir) if resume is True else resume
        return Path(found) if found and not self.args.ignore_data_skip else None

    def _masked_batches(self, loader: Iterator[Any], count: int) -> list[Mapping[str, Any]]:
        """One optimizer step's batches, masked at its rate."""
        batches = list(islice(loader, count))
        feed = self._epochs.feed
        if feed is None or not batches:
            return batches
        progress = self.state.global_step / max(self.state.max_steps, 1)
        self._rate = feed.collator.options.rate_at(progress) if feed.pads_only else None
        return [feed.finish(batch, progress) for batch in batches]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._rate is not None:
            logs["mlm_probability"] = self._rate
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self._collator is not None and self.args.should_save:  # first, so that a push has it
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            save_settings(settings_of(self._collator), folder)
        if self._epochs.sharded_loader is not None and self.is_in_train and output_dir is not None:
            self._epochs.sharded_loader.save_positions(Path(output_dir))
        with compat.saving_on_any_machine(self.model):
            super().save_model(output_dir, *args, **kwargs)

    # Data loaders

    @property
    def _collator(self) -> Collator | None:
        return self.data_collator if isinstance(self.data_collator, Collator) else None

    def _shards_stream(self) -> bool:
        checkpoint = self._epochs.checkpoint
        return (
            self._collator is not None
            and streaming.can_shard(self.train_dataset, self.accelerator)
            and (checkpoint is None or streaming.was_sharded(checkpoint))
        )

    def get_train_dataloader(self) -> DataLoader[Any]:
        collator, rows = self._collator, _unwrapped(self.train_dataset)
        if collator is None:
            self._keep_columns_for_another_collator()
            return super().get_train_dataloader()
        if self._is_shared_stream(rows) and not has_length(rows):
            rows = streaming.SharedStream(rows)
        with overriding(self, train_dataset=rows):
            loader = self._loader(super().get_train_dataloader, collator)
        dataloader.set_training_collate(loader, collator, self.args)
        if self._shards_stream():
            like = compat.torch_loader(loader)
            return streaming.ShardedStreamLoader(
                self.train_dataset, like, self.args, self.accelerator
            )
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        if eval_dataset is None or isinstance(eval_dataset, str):
            rows = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        else:
            rows = eval_dataset
        return self._evaluation_loader(super().get_eval_dataloader, rows)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self._evaluation_loader(super().get_test_dataloader, test_dataset)

    def _evaluation_loader(
        self, build: Callable[[Any], DataLoader[Any]], rows: Any
    ) -> DataLoader[Any]:
        self.remove_callback(MaskingCallback)
        collator, rows = self._collator, _unwrapped(rows)
        # Evaluation scores every row of the dataset that it was given, never a cached loader's.
        with overriding(self.args, dataloader_drop_last=False, dataloader_persistent_workers=False):
            if collator is None:
                self._keep_columns_for_another_collator()
                return build(rows)
            if self._is_shared_stream(rows):
                rows = streaming.EvenStream(rows, self.args.eval_batch_size * self.args.world_size)
            loader = self._loader(lambda: build(rows), collator)
        dataloader.set_evaluation_collate(loader, collator)
        return loader

    def _loader(self, build: Callable[[], DataLoader[Any]], collator: Collator) -> DataLoader[Any]:
        compat.keep_columns(self, COLLATOR_COLUMNS)
        loader = build()
        dataloader.read_arrow(loader, collator)
        compat.stay_on_host(loader)  # until its targets are counted
        return loader

    def _keep_columns_for_another_collator(self) -> None:
        compat.keep_columns(self, STORED_COLUMNS)

    def _is_shared_stream(self, rows: object) -> bool:
        return isinstance(rows, IterableDataset) and self.args.world_size > 1


def _unwrapped(rows: Any) -> Any:
    """Unwrap a `FastDataset`, which Trainer's column filter and samplers do not know."""
    return rows.dataset if isinstance(rows, FastDataset) else rows
