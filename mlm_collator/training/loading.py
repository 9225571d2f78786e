"""The half of `MLMTrainer` that makes batches: their masks, their columns and their rate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint, has_length

from .. import hub, private
from ..batches.arrow import FastDataset
from ..collators.sharing import SharableCollator
from ..columns import COLLATOR_COLUMNS, PACKED
from ..private import overriding
from . import dealing, feeding, streams
from .callback import EpochCallback, MaskingCallback


class LoadingTrainer(Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.data_collator, "mlm", True) is False:
            raise ValueError("MLMTrainer needs mlm=True. Train a causal model with Trainer.")
        if self.accelerator.dataloader_config.dispatch_batches is None:
            self.accelerator.dataloader_config.dispatch_batches = False  # it needs equal widths
        self._epochs = EpochCallback()
        self._rate: float | None = None  # of the latest step, under a schedule
        self.add_callback(self._epochs)

    @property
    def _collator(self) -> SharableCollator | None:
        return self.data_collator if isinstance(self.data_collator, SharableCollator) else None

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.remove_callback(MaskingCallback)  # its work is done here, and its limits do not apply
        named = resume_from_checkpoint
        found = get_last_checkpoint(self.args.output_dir) if named is True else named
        checkpoint = Path(found) if found and not self.args.ignore_data_skip else None
        self._epochs.collator, self._epochs.checkpoint = self._collator, checkpoint
        # A dealt stream finds its own place, so Trainer must skip no batches.
        with overriding(self.args, **{"ignore_data_skip": True} if self._deals() else {}):
            return super().train(named, *args, **kwargs)

    def _deals(self) -> bool:
        checkpoint = self._epochs.checkpoint
        return (
            self._collator is not None
            and dealing.can_be_dealt(self.train_dataset, self.accelerator)
            and (checkpoint is None or dealing.was_dealt(checkpoint))
        )

    def get_train_dataloader(self) -> DataLoader[Any]:
        collator, rows = self._collator, _unwrapped(self.train_dataset)
        if collator is None:
            private.keep_columns(self, [PACKED])
            return super().get_train_dataloader()
        if self._is_shared_stream(rows) and not has_length(rows):
            rows = streams.SharedStream(rows)
        with overriding(self, train_dataset=rows):
            loader = self._loader(super().get_train_dataloader, collator)
        feeding.feed_training(loader, collator, self.args)
        if self._deals():
            like = private.torch_loader(loader)
            return dealing.DealtLoader(self.train_dataset, like, self.args, self.accelerator)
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
                private.keep_columns(self, [PACKED])
                return build(rows)
            if self._is_shared_stream(rows):
                rows = streams.EvenStream(rows, self.args.eval_batch_size * self.args.world_size)
            loader = self._loader(lambda: build(rows), collator)
        feeding.feed_evaluation(loader, collator)
        return loader

    def _loader(
        self, build: Callable[[], DataLoader[Any]], collator: SharableCollator
    ) -> DataLoader[Any]:
        private.keep_columns(self, COLLATOR_COLUMNS)
        loader = build()
        feeding.read_arrow(loader, collator)
        private.stay_on_host(loader)  # until its targets are counted
        return loader

    def _is_shared_stream(self, rows: object) -> bool:
        return isinstance(rows, IterableDataset) and self.args.world_size > 1

    def _next_batches(self, batches: Iterator[Any], count: int) -> list[Mapping[str, Any]]:
        """An optimizer step's batches, masked at its rate."""
        feed, fetched = self._epochs.feed, list(islice(batches, count))
        if feed is None:
            return fetched
        progress = self.state.global_step / max(self.state.max_steps, 1)
        if fetched:
            self._rate = feed.collator.options.rate_at(progress) if feed.pads_only else None
        return [feed.finish(batch, progress) for batch in fetched]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._rate is not None:
            logs["mlm_probability"] = self._rate
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self._collator is not None and self.args.should_save:  # first, so that a push has it
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            hub.save_settings(self._collator.settings(), folder)
        if self._epochs.dealt is not None and self.is_in_train and output_dir is not None:
            self._epochs.dealt.save_places(Path(output_dir))
        with private.saving_on_any_machine(self.model):
            super().save_model(output_dir, *args, **kwargs)


def _unwrapped(rows: Any) -> Any:
    """Trainer's column filter and samplers know a `datasets.Dataset`, and not our wrapper."""
    return rows.dataset if isinstance(rows, FastDataset) else rows
