"""What a run shows at its end: the scores beside a baseline, filled-in text and the loss curve."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from matplotlib.figure import Figure
from transformers import PreTrainedModel

from ...collators.mlm import MLMCollator
from ...columns import IGNORE_INDEX
from ...inspection.tables import table
from ...ragged import Array
from ...training.metrics import Tally
from ...vocabulary import Spellings

Metrics = Mapping[str, float]

_COLUMNS = {
    "loss": "loss",
    "accuracy": "accuracy",
    "masked_loss": "loss at masks",
    "masked_accuracy": "accuracy at masks",
}


def log_frequencies(counts: Array, collator: MLMCollator) -> torch.Tensor:
    """The log probability of each id as a target, with one added to every count."""
    smoothed = counts * collator.plan.maskable + 1.0
    return torch.from_numpy(np.log(smoothed / smoothed.sum())).float()


def frequency_baseline(
    guess: torch.Tensor, rows: Dataset, collator: MLMCollator
) -> dict[str, float]:
    """The evaluation's metrics, on its own masks, for a model whose logits are always `guess`."""
    tally = Tally(collator.vocabulary.mask_id)
    for columns in rows.iter(64):
        batch = collator(columns)
        scored = batch["labels"] != IGNORE_INDEX
        wanted = batch["labels"][scored]
        tally.add(-guess[wanted], guess.argmax(), wanted, batch["input_ids"][scored])
    return tally.metrics()


def score_table(scores: Mapping[str, Metrics]) -> str:
    def cell(metrics: Metrics, key: str) -> str:
        value = format(metrics.get(key, np.nan), ".3f" if "loss" in key else ".1%")
        return value + (f" ± {metrics[f'{key}_margin']:.3f}" if f"{key}_margin" in metrics else "")

    rows = [[name, *(cell(metrics, key) for key in _COLUMNS)] for name, metrics in scores.items()]
    return table([["(± 95% interval)", *_COLUMNS.values()], *rows])


@torch.no_grad()
def filled_in(
    model: PreTrainedModel, collator: MLMCollator, rows: Dataset, count: int = 4
) -> Iterator[str]:
    """From evenly spaced rows, a word hidden in its context, and the model's guesses for it."""
    model.eval()
    tokenizer: Any = collator.tokenizer
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    for index in range(0, len(rows), max(len(rows) // count, 1))[:count]:
        row = rows[index]
        ends = [at for at, position in enumerate(row.get("position_ids", ())) if position == 0]
        ids = row["input_ids"][: ends[1] if len(ends) > 1 else None][: collator.max_length]
        text = [at for at, token in enumerate(ids) if token not in tokenizer.all_special_ids]
        whole = _is_whole_word(ids, collator.spellings)
        words = [at for at in text if whole[at] and decode(ids[at]).strip().isalpha()] or text
        if not words:
            continue
        at = words[len(words) // 2]
        hidden = [*ids[:at], tokenizer.mask_token_id, *ids[at + 1 :]]
        logits = model(input_ids=torch.tensor([hidden], device=model.device)).logits[0, at]
        best = logits[: len(tokenizer)].topk(3).indices.tolist()
        truth, *guesses = (decode([token]).strip() for token in [ids[at], *best])
        context = decode(hidden[max(at - 8, text[0]) : min(at + 8, text[-1]) + 1])
        yield f"{' '.join(context.split())}\n    guesses: {', '.join(guesses)}   (text: {truth})"


def _is_whole_word(ids: list[int], spellings: Spellings | None) -> Array:
    """Whether each token is a word by itself. Every one is, if the vocabulary shows no words."""
    if spellings is None:
        return np.ones(len(ids), bool)
    begins = spellings.word_begins(np.array(ids, np.int64), np.arange(len(ids)) == 0)
    return begins & np.append(begins[1:], True)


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
