"""What a run shows at its end: the scores beside a baseline, and the loss curve."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from matplotlib.figure import Figure

from ...collators.base import Collator
from ...columns import IGNORE_INDEX
from ...evaluation.metrics import sums_for
from ...stats import table

Metrics = Mapping[str, float]

_COLUMNS = {
    "loss": "loss",
    "accuracy": "accuracy",
    "masked_loss": "loss at masks",
    "masked_accuracy": "accuracy at masks",
}


def frequency_baseline(guess: torch.Tensor, rows: Dataset, collator: Collator) -> dict[str, float]:
    """The evaluation's metrics, on its own masks, for a model whose logits are always `guess`.

    Where labels also hold special tokens, such as sentinels, it knows their frequencies too.
    """

    def batches() -> Iterator[tuple[Any, torch.Tensor]]:
        for batch in map(collator, rows.iter(64)):
            yield batch, batch["labels"][batch["labels"] != IGNORE_INDEX]

    if not collator.keeps_positions:
        counts: Any = sum(wanted.bincount(minlength=len(guess)) for _, wanted in batches())
        special = counts / counts.sum() * ~torch.from_numpy(collator.plan.maskable)
        guess = (guess.exp() * (1 - special.sum()) + special).log()
    tally = sums_for(collator)
    for batch, wanted in batches():
        tally.add(-guess[wanted], guess.argmax(), batch)
    return tally.metrics()


def score_table(scores: Mapping[str, Metrics]) -> str:
    def cell(metrics: Metrics, key: str) -> str:
        value = format(metrics.get(key, np.nan), ".3f" if "loss" in key else ".1%")
        return value + (f" ± {metrics[f'{key}_margin']:.3f}" if f"{key}_margin" in metrics else "")

    keys = [key for key in _COLUMNS if any(key in metrics for metrics in scores.values())]
    rows = [[name, *(cell(metrics, key) for key in keys)] for name, metrics in scores.items()]
    return table([["(± 95% interval)", *map(_COLUMNS.__getitem__, keys)], *rows])


def loss_figure(history: list[dict[str, Any]], baseline: float | None, kept: int) -> Figure:
    """`kept` is the step whose weights were saved."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    training = {entry["step"]: entry["loss"] for entry in history if "loss" in entry}
    # The closing evaluation is logged at the last step, even if it is of an earlier checkpoint.
    validation = {e["step"]: e["eval_loss"] for e in reversed(history) if "eval_loss" in e}
    for points, label, style in ((training, "training", "-"), (validation, "validation", "o")):
        if points:
            axes.plot(list(points), list(points.values()), style, label=label)
    if 0 in validation:
        axes.axhline(validation[0], color="C1", linestyle=":", label="before training")
    if kept < max(validation, default=0):
        axes.axvline(kept, color="C2", linewidth=0.8, label=f"kept: step {kept:,}")
    low, high = axes.get_ylim()
    # Far above an adapted model's loss, it would flatten the curve.
    if baseline is not None and (0 not in validation or baseline < 2 * high - low):
        axes.axhline(baseline, color="grey", linestyle="--", label="guessing by frequency")
    axes.set(xlabel="step", ylabel="loss at the targets (nats)")
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.legend(frameon=False)
    return figure
