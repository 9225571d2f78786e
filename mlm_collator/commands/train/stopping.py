"""Early stopping, read off the log, so that a resumed run stops where an unbroken one would."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .checkpoints.record import STATE


class Patience(TrainerCallback):
    def __init__(self, evaluations: int) -> None:
        self.evaluations = evaluations

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        by_step = {e["step"]: e[name] for e in state.log_history if name in e and e["step"]}
        if values := list(by_step.values()):
            best = values.index((max if args.greater_is_better else min)(values))
            control.should_training_stop |= len(values) - 1 - best >= self.evaluations

    on_train_begin = on_evaluate  # the run may have been killed after it had stopped

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if args.eval_strategy == "steps" and state.global_step >= state.max_steps:
            control.should_evaluate = control.should_save = True  # the last step may be the best


def find_the_best(state: TrainerState, resumed: Path) -> None:
    """A checkpoint names the best one by a path, which is stale if the run's folder has moved."""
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
    early = state.global_step < state.max_steps
    ended = f"Stopped early, at step {state.global_step:,} of {state.max_steps:,}. " * early
    return f"{ended}The model is the best checkpoint, that of step {kept_step(args, state):,}."
