"""Progress as one bar that carries the current loss, in place of a printed dict for each log."""

from __future__ import annotations

from typing import Any

from transformers import ProgressCallback, Trainer, TrainerState


class LossBar(ProgressCallback):
    def on_log(
        self, args: Any, state: TrainerState, control: Any, logs: Any, **kwargs: Any
    ) -> None:
        if self.training_bar is None:
            return
        if "loss" in logs:
            shown = {
                name: f"{logs[name]:.3f}" for name in ("loss", "mlm_probability") if name in logs
            }
            self.training_bar.set_postfix(shown)
        elif "eval_loss" in logs:
            self.training_bar.write(f"step {state.global_step}: eval_loss={logs['eval_loss']:.3f}")


def show_progress(trainer: Trainer) -> None:
    if trainer.pop_callback(ProgressCallback) is not None:  # with --disable_tqdm there is none
        trainer.add_callback(LossBar())
