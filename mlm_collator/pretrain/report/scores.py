"""The closing evaluation, its frequency baseline, and the table that shows them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from datasets import Dataset

from ...collators.base import Collator
from ...columns import IGNORE_INDEX
from ...compat import overriding
from ...evaluation.compare import Difference, measure_per_byte, text_key
from ...evaluation.metrics import Measurement, sums_for
from ...stats import Interval, mean_per_token, table
from ...training.trainer import MLMTrainer
from ...vocabulary import spelled
from ..setup.adapt import NEW_HEAD, NEW_VOCABULARY
from ..setup.build import Setup
from ..setup.vocabulary import held_out_passages
from ..trainer import RunTrainer, for_evaluation
from .sources import losses_of

_LISTED = 20  # sources in the printed table
_WORSE = (
    "The run ended with a higher loss than it began. Lower --learning_rate, or add "
    "--early_stopping_patience."
)
_NO_VERDICT = {
    NEW_HEAD: "The starting model had no masked-LM head, so these losses do not tell whether its "
    "encoder gained. Judge that on a task.",
    NEW_VOCABULARY: "The starting model has another tokenizer, and could not be scored per byte on "
    "the same text. So there is no verdict against it.",
}


@dataclass
class RunScores:
    model: Metrics
    before: Metrics | None = None
    baseline: Metrics | None = None
    by_source: dict[str, Metrics] = field(default_factory=dict)
    change: Difference | None = None  # the model less `before`, paired
    per_byte: Difference | None = None  # the model less the start, which has another tokenizer

    def table(self, title: str) -> str:
        rows = {"guessing by frequency": self.baseline, "before training": self.before}
        rows[title] = self.model
        rows |= {f"  {name}": scores for name, scores in list(self.by_source.items())[:_LISTED]}
        table = score_table({name: scores for name, scores in rows.items() if scores})
        unlisted = len(self.by_source) - _LISTED
        table += f"\n  and {unlisted:,} more, in eval_results.json" if unlisted > 0 else ""
        if (pair := self.per_byte) is not None:
            table += (
                f"\nloss per byte, in {len(pair.first.examples.keys)} passages: "
                f"{pair.first.loss.value:.3f} with the old vocabulary, and now "
                f"{pair.second.loss.value:.3f}"
            )
        return table

    def verdict(self) -> str | None:
        if change := self.per_byte or self.change:
            sentence = change.verdict[0].upper() + change.verdict[1:]
            advice = "Train for longer, or keep the vocabulary." if self.per_byte else _WORSE
            return f"{sentence} {advice}" if change.loss.value > 0 else sentence
        if self.before is not None:
            why = [sentence for cause, sentence in _NO_VERDICT.items() if cause in self.before]
            worse = [_WORSE] if self.model["loss"] > self.before["loss"] else []
            return " ".join(why[:1] + worse) or None
        if self.baseline is not None and self.model["loss"] >= self.baseline["loss"]:
            return "The model does no better than guessing by frequency."
        return None

    def flat(self) -> dict[str, float]:
        named = {"baseline": self.baseline, "before": self.before, "eval": self.model}
        named |= {f"eval_{name}": scores for name, scores in self.by_source.items()}
        if self.change is not None:
            loss, accuracy = self.change.loss, self.change.accuracy
            widths = margins(loss=loss, accuracy=accuracy)
            named["change"] = {"loss": loss.value, "accuracy": accuracy.value} | widths
        if (pair := self.per_byte) is not None:
            named["per_byte"] = {
                "start_loss": pair.first.loss.value,
                "loss": pair.second.loss.value,
            }
            named["per_byte_change"] = {"loss": pair.loss.value} | margins(loss=pair.loss)
        return {
            f"{prefix}_{name}": value
            for prefix, scores in named.items()
            for name, value in (scores or {}).items()
        }


def evaluate(trainer: MLMTrainer, rows: object = None, prefix: str = "eval") -> dict[str, float]:
    metrics = trainer.evaluate(rows, metric_key_prefix=prefix)
    for source in trainer.sources if isinstance(trainer, RunTrainer) else ():
        metrics.pop(f"{prefix}_{source}_loss", None)  # `RunScores.by_source` has more
    widths = {} if trainer.measurement is None else margins(loss=trainer.measurement.loss)
    return {name.removeprefix(f"{prefix}_"): value for name, value in metrics.items()} | widths


def margins(**intervals: Interval) -> dict[str, float]:
    """The margins of these intervals. With a handful of rows there are none."""
    return {f"{name}_margin": i.margin for name, i in intervals.items() if math.isfinite(i.margin)}


def score(trainer: MLMTrainer, setup: Setup) -> RunScores:
    rows, spans = setup.corpus.validation, setup.corpus.scored.by_source
    assert rows is not None
    by_source: dict[str, Metrics] = {}
    for name, span in spans.items() if len(spans) > 1 else ():
        with overriding(trainer, log=lambda *_: None):  # the whole's log has each source's loss
            own = evaluate(trainer, rows.select(span, keep_in_memory=True), "source")
        by_source[name] = own | _change_in_part(trainer)
    scores = RunScores(evaluate(trainer), by_source=by_source)
    if setup.log_frequencies is not None and trainer.args.should_save:
        collator = for_evaluation(setup.collator)
        collator.label_pad = IGNORE_INDEX
        scores.baseline = frequency_baseline(setup.log_frequencies, rows, collator)
    if isinstance(trainer, RunTrainer):
        _add_before(scores, trainer)
    return scores


def _change_in_part(trainer: MLMTrainer) -> dict[str, float]:
    """The change in loss since training began, on the rows that were just evaluated."""
    before = trainer.before if isinstance(trainer, RunTrainer) else None
    if before is None or trainer.measurement is None:
        return {}
    last = trainer.measurement.examples
    if (earlier := losses_of(last, before.examples)) is None:
        return {}
    change = mean_per_token(last.losses - earlier, last.targets)
    return {"loss_change": change.value} | margins(loss_change=change)


def _add_before(scores: RunScores, trainer: RunTrainer) -> None:
    first, last, before = trainer.before, trainer.measurement, trainer.manager.record.before
    if first is not None and last is not None:
        if was_moved := NEW_VOCABULARY in (before or ()):
            last = _per_byte(trainer, first) or last
        if not first.pairs_with(last):
            warnings.warn(
                "The rows or masks to evaluate on have changed since the run began, so its scores "
                "are not held against those before training. mlm-collator compare can do that.",
                stacklevel=2,
            )
            return
        names = "the starting model", "the trained model"
        if was_moved:
            scores.per_byte = Difference(names, first, last, unit="nats per byte")
        else:
            spell = partial(spelled, trainer.processing_class)
            scores.change = Difference(names, first, last, spell)
    scores.before = before


def _per_byte(trainer: RunTrainer, first: Measurement) -> Measurement | None:
    """The trained model, on the passages that the starting one was measured on."""
    texts = [t for t in held_out_passages(trainer.data) if text_key(t) in first.examples.keys]
    shown = trainer.is_world_process_zero() and not trainer.args.disable_tqdm
    tokenizer = trainer.processing_class
    return measure_per_byte(trainer.model, tokenizer, texts, progress=shown) if texts else None


Metrics = Mapping[str, float]

_COLUMNS = {
    "loss": "loss",
    "accuracy": "accuracy",
    "masked_loss": "loss at masks",
    "masked_accuracy": "accuracy at masks",
    "loss_change": "change in loss",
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
        is_special = ~collator.plan.maskable | collator.vocabulary.table(collator.plan.marks)
        special = torch.where(torch.from_numpy(is_special), counts / counts.sum(), 0)
        guess = (guess.exp() * (1 - special.sum()) + special).log()
    tally = sums_for(collator)
    for batch, wanted in batches():
        tally.add(-guess[wanted], guess.argmax(), batch)
    return tally.metrics()


def score_table(scores: Mapping[str, Metrics]) -> str:
    def cell(metrics: Metrics, key: str) -> str:
        if key not in metrics:
            return ""
        value = format(metrics[key], ".3f" if "loss" in key else ".1%")
        return value + (f" ± {metrics[f'{key}_margin']:.3f}" if f"{key}_margin" in metrics else "")

    keys = [key for key in _COLUMNS if any(key in metrics for metrics in scores.values())]
    rows = [[name, *(cell(metrics, key) for key in keys)] for name, metrics in scores.items()]
    return table([["(± 95% interval)", *map(_COLUMNS.__getitem__, keys)], *rows])
