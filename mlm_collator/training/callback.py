"""Tells a collator which epoch a Trainer is in, so that a resumed run masks as the first did."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from ..collators.mlm import MLMCollator
from ..collators.options import OPTION_NAMES
from ..collators.steps import Evaluating, Fixed, hashed
from ..columns import IGNORE_INDEX
from . import loaders

# Where a checkpoint's trainer_state.json notes the current pass over a stream of unknown length.
_STREAM_STATE = "mlm_collator.stream"


def training_view(collator: MLMCollator, args: TrainingArguments) -> MLMCollator:
    """The copy of `collator` that masks the training batches."""
    return collator.per_epoch(args.seed if collator.seed is None else collator.seed)


class EpochCallback(TrainerCallback):
    """Gives the training loader a copy of `collator` that masks by seed and epoch.

    With a rate schedule the loader only pads, and `MLMTrainer` masks with `view` at the step.
    """

    collator: MLMCollator | None = None
    view: MLMCollator | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        loader = kwargs["train_dataloader"]
        self.view = None
        if self.collator is not None:
            self.view, self._followed = training_view(self.collator, args), self.collator.options
            loaders.set_collator(loader, self.view.pad if self.view.rate_schedule else self.view)
        if has_length(loader):
            steps_per_epoch = max(-(-len(loader) // args.gradient_accumulation_steps), 1)
            self._epochs: Iterator[int] = count(state.global_step // steps_per_epoch)
        else:
            self._epochs = self._passes(loader, args, state)
        self._replaying = False

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.view is None:
            return
        self._follow()
        epoch = next(self._epochs)
        self.view.set_epoch(epoch)
        # Starting a loader draws a seed. Drawn from the global generator, it would shift dropout
        # in a resumed run, whose persistent workers start at another point.
        seed = hashed("loader", args.seed, epoch, args.process_index)
        loaders.inner(kwargs["train_dataloader"]).generator = torch.Generator().manual_seed(seed)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._replaying = False

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._follow()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._replaying:  # the checkpoint was at the very end of its pass: no reason to stop
            self._replaying = False
            control.should_training_stop = state.global_step >= state.max_steps

    def _follow(self) -> None:
        """Pass on to the copy whatever another callback has changed in the collator's options."""
        if self.collator is None or self.collator.options is self._followed:
            return
        before, self._followed = self._followed, self.collator.options
        if bool(before.rate_schedule) != bool(self._followed.rate_schedule):
            raise ValueError("A rate schedule cannot start or end during training. Use its phases.")
        for name in OPTION_NAMES:
            if getattr(self._followed, name) != getattr(before, name):
                setattr(self.view, name, getattr(self._followed, name))

    def _passes(self, loader: Any, args: TrainingArguments, state: TrainerState) -> Iterator[int]:
        """Number the passes over a stream, and put a resumed run back in the right one.

        Trainer resumes by skipping every batch seen so far within the first pass. If the run was
        in a later one, that skips the whole pass, and the next is steered to the saved place.
        """
        saved = state.stateful_callbacks.get(_STREAM_STATE, {"epoch": 0, "first_step": 0})
        epoch = saved["epoch"]
        if state.global_step and not args.ignore_data_skip:
            yield 0
            if epoch:
                if hasattr(loader, "set_epoch"):
                    set_epoch = loader.set_epoch
                    loader.set_epoch = lambda _: set_epoch(epoch)  # follows `epoch` as it grows
                steps = state.global_step - saved["first_step"]
                loader.skip_batches = steps * args.gradient_accumulation_steps
                self._replaying = True
                yield epoch
                loader.skip_batches = 0
            epoch += 1
        while True:
            state.stateful_callbacks[_STREAM_STATE] = {
                "epoch": epoch,
                "first_step": state.global_step,
            }
            yield epoch
            epoch += 1


class MaskingCallback(EpochCallback):
    """Exact resumes and fixed evaluation masks for a Trainer other than `MLMTrainer`.

    Pass the same collator that the Trainer gets. A Trainer lets no callback near its evaluation
    loader, so that collator itself is switched to fixed masks, and training gets a copy.
    """

    collator: MLMCollator

    def __init__(self, collator: MLMCollator) -> None:
        if not isinstance(collator, MLMCollator):
            raise TypeError(f"MaskingCallback takes an MLMCollator, got {type(collator).__name__}.")
        self.collator = collator
        if not isinstance(collator.randomness, Fixed):
            collator.randomness = Evaluating(seed=0)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._check_labels()
        if self.collator.rate_schedule:
            raise ValueError("Only MLMTrainer follows rate_schedule. Use it, or drop the schedule.")
        if loaders.collator_of(kwargs["train_dataloader"]) is not self.collator:
            raise ValueError(
                "The Trainer's data_collator is not the collator that MaskingCallback was given. "
                "Pass the same object to both, with no wrapper around it."
            )
        super().on_train_begin(args, state, control, **kwargs)

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        self._check_labels()

    def _check_labels(self) -> None:
        if self.collator.masker.label_pad != IGNORE_INDEX:
            raise ValueError(
                f"With label_pad={self.collator.label_pad!r}, this Trainer would train on the "
                "padding in the labels. Use label_pad=-100, or MLMTrainer, which takes either."
            )
