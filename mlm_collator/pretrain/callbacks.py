"""When a run skips a step or stops: non-finite steps, and early stopping."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..calling import evaluation_mode
from ..fast.outputs import logits_for
from .checkpoints.record import STATE

# Steps. Under fp16 the loss scale halves at each overflow, from 2**16, which takes fewer than this.
PATIENCE = 25


def is_finite(tensors: Iterable[Tensor | None]) -> Tensor:
    """Whether all the tensors are finite. Of a sharded one, only this rank's part is read."""
    own = [t.to_local() if hasattr(t, "to_local") else t for t in tensors if t is not None]
    return nn.utils.get_total_norm([t.detach() for t in own]).isfinite()


@torch.no_grad()
def has_finite_outputs(model: nn.Module, ids: Tensor) -> bool:
    """Whether the weights are finite, and so is what they compute for `ids`."""
    finite_weights = bool(is_finite(model.parameters()))
    with evaluation_mode(model):
        finite_logits = bool(logits_for(model, ids).isfinite().all())
    return finite_weights and finite_logits


@dataclass
class NonFiniteStreak:
    """The steps in a row whose loss or gradient was not finite."""

    scaled: bool  # fp16's scaler finds its scale by overflowing
    length: int = 0
    first: int = 0

    def note(self, step: int, *, finite: bool) -> None:
        self.length = 0 if finite else self.length + 1
        if self.length == 1:
            self.first = step
            if not self.scaled:
                warnings.warn(f"Skipped step {step}, which was not finite.", stacklevel=2)

    @property
    def is_suspect(self) -> bool:
        """Whether a save should wait, so that it does not displace a good checkpoint."""
        return self.length > 1 and not self.scaled

    @property
    def is_hopeless(self) -> bool:
        return self.length >= PATIENCE


class AtTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.action()


class EarlyStopping(TrainerCallback):
    """Reads its patience off the log, so that a resumed run stops where an unbroken one would."""

    def __init__(self, evaluations: int) -> None:
        self.evaluations = evaluations

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        by_step = {e["step"]: e[name] for e in state.log_history if name in e and e["step"]}
        if values := list(by_step.values()):
            best = max(values) if args.greater_is_better else min(values)
            since_the_best = len(values) - 1 - values.index(best)
            if since_the_best >= self.evaluations:
                control.should_training_stop = True

    on_train_begin = on_evaluate  # the run may have been killed after it had stopped

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if args.eval_strategy == "steps" and state.global_step >= state.max_steps:
            control.should_evaluate = control.should_save = True  # the last step may be the best


def find_the_best(state: TrainerState, resumed: Path) -> None:
    """Restore the best checkpoint's path, which is stale if the run's folder has moved."""
    saved = TrainerState.load_from_json(resumed / STATE)
    if saved.best_model_checkpoint is None:
        return
    beside = resumed.parent / Path(saved.best_model_checkpoint).name
    if not beside.exists():
        warnings.warn(f"The best checkpoint so far, {beside}, is gone.", stacklevel=2)
        saved = TrainerState()
    state.best_metric, state.best_global_step = saved.best_metric, saved.best_global_step
    state.best_model_checkpoint = saved.best_model_checkpoint and str(beside)


def kept_step(args: TrainingArguments, state: TrainerState) -> int:
    """The step whose weights the finished model has."""
    if args.load_best_model_at_end and state.best_model_checkpoint:
        return int(state.best_model_checkpoint.rpartition("-")[2])
    return state.global_step


def outcome(args: TrainingArguments, state: TrainerState) -> str | None:
    if not args.load_best_model_at_end:
        return None
    kept = f"The model is the best checkpoint, that of step {kept_step(args, state):,}."
    if state.global_step < state.max_steps:
        return f"Stopped early, at step {state.global_step:,} of {state.max_steps:,}. {kept}"
    return kept
