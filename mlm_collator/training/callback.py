"""Tells a collator which epoch a Trainer is in, so that a resumed run masks as the first did."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from .. import compat
from ..collators.base import Collator
from ..collators.randomness import Evaluating, Fixed, hashed
from .dataloader import TrainingCollate, set_training_collate
from .streaming import STREAM_STATE, ShardedStreamLoader


class EpochCallback(TrainerCallback):
    """Makes the training loader mask by seed, epoch and example, and tells it the epoch."""

    collator: Collator | None = None
    feed: TrainingCollate | None = None
    sharded_loader: ShardedStreamLoader | None = None
    checkpoint: Path | None = None  # that a sharded stream resumes from

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        loader = kwargs["train_dataloader"]
        self.feed = None
        if self.collator is not None:
            self.feed = set_training_collate(loader, self.collator, args)
        self.sharded_loader = loader if isinstance(loader, ShardedStreamLoader) else None
        self._replaying = self.sharded_loader is not None and self.checkpoint is not None
        if self.sharded_loader is not None:
            self._epochs = self.sharded_loader.passes(state, self.checkpoint)
        elif has_length(loader):
            steps_per_epoch = max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
            self._epochs = count(state.global_step // steps_per_epoch)
        else:
            self._epochs = self._passes(loader, args, state)

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.feed is None:
            return
        epoch = next(self._epochs)
        self.feed.epochs.set_epoch(epoch)
        # Starting a loader draws a seed. Drawn from the global generator, it would shift dropout
        # in a resumed run, whose persistent workers start at another point.
        seed = hashed("loader", args.seed, epoch, args.process_index)
        loader = compat.torch_loader(kwargs["train_dataloader"])
        loader.generator = torch.Generator().manual_seed(seed)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._replaying = False

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._replaying:  # the checkpoint was at the very end of its pass: no reason to stop
            self._replaying = False
            control.should_training_stop = state.global_step >= state.max_steps

    def _passes(self, loader: Any, args: TrainingArguments, state: TrainerState) -> Iterator[int]:
        """Number the passes over a stream that is not sharded, and note where each begins."""
        saved = state.stateful_callbacks.get(STREAM_STATE, {"epoch": 0, "first_step": 0})
        first = self._pass = saved["epoch"]
        if state.global_step and not args.ignore_data_skip:
            steps = state.global_step - saved["first_step"]
            yield from self._replay(loader, steps * args.gradient_accumulation_steps)
            first += 1
        for number in count(first):
            self._pass = number
            place = {"epoch": number, "first_step": state.global_step}
            state.stateful_callbacks[STREAM_STATE] = place
            yield number

    def _replay(self, loader: Any, batches_into_pass: int) -> Iterator[int]:
        """The passes that bring a resumed run to its place."""
        # Trainer skips every batch seen so far within pass 0. If the checkpoint was in a later
        # pass, that uses this one up.
        yield 0
        if self._pass > 0:
            compat.pin_epoch(loader, lambda: self._pass)  # from here on, Trainer's count is off
            compat.skip_batches(loader, batches_into_pass)
            self._replaying = True
            yield self._pass
            compat.skip_batches(loader, 0)


class MaskingCallback(EpochCallback):
    """Exact resumes and fixed evaluation masks for a Trainer other than `MLMTrainer`.

    A Trainer lets no callback near its evaluation loader, so the collator itself is switched to
    fixed masks, and the training loader is told its steps.

    Args:
        collator: The same object that the Trainer gets as `data_collator`.

    >>> from mlm_collator import MLMCollator
    >>> collator = MLMCollator.from_ids(vocab_size=100, pad_token_id=0, mask_token_id=1)
    >>> callbacks = [MaskingCallback(collator)]  # for Trainer(..., callbacks=callbacks)
    >>> rows = [list(range(10, 50))]
    >>> collator(rows)["labels"].equal(collator(rows)["labels"])
    True
    """

    collator: Collator

    def __init__(self, collator: Collator) -> None:
        if not isinstance(collator, Collator):
            raise TypeError(f"MaskingCallback takes an MLMCollator, got {type(collator).__name__}.")
        self.collator = collator
        if not isinstance(collator.randomness, Fixed):
            collator.randomness = Evaluating(seed=0)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.collator.options.rate_schedule:
            raise ValueError("Only MLMTrainer follows rate_schedule. Use it, or drop the schedule.")
        super().on_train_begin(args, state, control, **kwargs)
        if self.feed is None:
            raise ValueError(
                "The Trainer's data_collator is not the collator that MaskingCallback was given. "
                "Pass the same object to both, with no wrapper around it."
            )
