"""The learning rate: its schedule, and a new one for a resumed run."""

from __future__ import annotations

import warnings

import torch
from transformers import Trainer, TrainingArguments, get_scheduler

_DECAY = 0.1  # the share of the steps, in warmup_stable_decay


def scheduler_settings(args: TrainingArguments, steps: int) -> dict[str, object]:
    given = dict(args.lr_scheduler_kwargs or {})
    if args.lr_scheduler_type == "warmup_stable_decay":
        given.setdefault("num_decay_steps", max(round(steps * _DECAY), 1))
    return given


def check_scheduler(args: TrainingArguments) -> None:
    """Build the schedule on a stand-in, since Trainer does so only after the data is prepared."""
    name = args.lr_scheduler_type.value
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    try:
        get_scheduler(name, optimizer, 1, 100, scheduler_settings(args, 100))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"--lr_scheduler_type {name} cannot be set up ({error}). Give its settings as JSON in "
            "--lr_scheduler_kwargs."
        ) from None


def rescale(trainer: Trainer, *, rate_was_given: bool) -> None:
    """A checkpoint brings its own learning rate. Put one that was given in its place."""
    scheduler, args = trainer.lr_scheduler, trainer.args
    if not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
        if rate_was_given:
            warnings.warn("This schedule keeps the checkpoint's learning rate.", stacklevel=2)
        return
    saved = scheduler.base_lrs[0]
    if not rate_was_given:
        args.learning_rate = float(saved)
    elif saved != args.learning_rate:
        scheduler.base_lrs = [
            args.learning_rate * (r / saved if saved else 1) for r in scheduler.base_lrs
        ]
        scheduler.last_epoch -= 1
        scheduler.step()  # to the same step again, at the new rate
        warnings.warn(
            f"--learning_rate is {args.learning_rate:g}, and was {saved:g} in the checkpoint. The "
            "new one is used from here on, at the same point of the schedule.",
            stacklevel=2,
        )
