"""Shows how training goes: a bar on a terminal, and elsewhere one line for each log."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState

_SHOWN = {
    "loss": "{:.3f}".format,
    "mlm_probability": "{:.3f}".format,
    "tokens": tqdm.format_sizeof,
    "tokens_per_second": tqdm.format_sizeof,
}


def _figures(logs: Mapping[str, float]) -> dict[str, str]:
    return {
        name.replace("_per_second", "/s"): shown(logs[name])
        for name, shown in _SHOWN.items()
        if name in logs
    }


def _evaluation_line(state: TrainerState, logs: Mapping[str, float]) -> str:
    return f"step {state.global_step}: eval_loss={logs['eval_loss']:.3f}"


class Bars(ProgressCallback):
    """One bar that carries the current loss, in place of a printed dict for each log."""

    def on_train_begin(self, args: Any, state: TrainerState, *rest: Any, **kwargs: Any) -> None:
        self.current_step = state.global_step
        if state.is_world_process_zero:
            self.training_bar = tqdm(
                desc="Training",
                total=state.max_steps,
                initial=state.global_step,
                dynamic_ncols=True,
            )

    def on_prediction_step(self, args: Any, state: TrainerState, *rest: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero and self.prediction_bar is None:
            total = len(kwargs["eval_dataloader"])
            self.prediction_bar: Any = tqdm(desc="Evaluating", total=total, leave=False)
        super().on_prediction_step(args, state, *rest, **kwargs)

    def on_log(
        self, args: Any, state: TrainerState, control: Any, logs: Any, **kwargs: Any
    ) -> None:
        if self.training_bar is None:
            return
        if "loss" in logs:
            self.training_bar.set_postfix(_figures(logs))
        elif "eval_loss" in logs:
            self.training_bar.write(_evaluation_line(state, logs))


class Lines(TrainerCallback):
    is_training = False  # the closing scores get a table of their own

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.is_training = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.is_training = False

    def on_log(
        self, args: Any, state: TrainerState, control: Any, logs: Any, **kwargs: Any
    ) -> None:
        if not (state.is_world_process_zero and self.is_training):
            return
        if "loss" in logs:
            figures = " ".join(f"{name}={value}" for name, value in _figures(logs).items())
            print(f"step {state.global_step} of {state.max_steps}: {figures}", flush=True)
        elif "eval_loss" in logs:
            print(_evaluation_line(state, logs), flush=True)


@contextmanager
def progress(trainer: Trainer) -> Iterator[None]:
    bars = Bars()
    for stock in (ProgressCallback, PrinterCallback):
        trainer.pop_callback(stock)
    trainer.add_callback(Lines() if trainer.args.disable_tqdm else bars)
    try:
        yield
    finally:  # or an error would share the bar's line
        if bars.training_bar is not None:
            bars.training_bar.close()
