"""The closing evaluation, and the files that hold its results."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from transformers import Trainer

from ...columns import IGNORE_INDEX
from . import summary
from .assembly import Setup
from .summary import Metrics

_LISTED = 20  # sources in the printed table


@dataclass
class Scores:
    model: Metrics
    before: Metrics | None = None
    baseline: Metrics | None = None
    by_source: dict[str, Metrics] = field(default_factory=dict)

    def table(self, title: str) -> str:
        rows = {"guessing by frequency": self.baseline, "before training": self.before}
        rows[title] = self.model
        rows |= {f"  {name}": scores for name, scores in list(self.by_source.items())[:_LISTED]}
        table = summary.score_table({name: scores for name, scores in rows.items() if scores})
        unlisted = len(self.by_source) - _LISTED
        return table + (f"\n  and {unlisted:,} more, in eval_results.json" if unlisted > 0 else "")

    def flat(self) -> dict[str, float]:
        named = {"baseline": self.baseline, "before": self.before, "eval": self.model}
        named |= {f"eval_{name}": scores for name, scores in self.by_source.items()}
        return {
            f"{prefix}_{name}": value
            for prefix, scores in named.items()
            for name, value in (scores or {}).items()
        }


def evaluate(trainer: Trainer, rows: object = None, prefix: str = "eval") -> dict[str, float]:
    metrics = trainer.evaluate(rows, metric_key_prefix=prefix)
    return {name.removeprefix(f"{prefix}_"): value for name, value in metrics.items()}


def score(trainer: Trainer, setup: Setup, before: Metrics | None) -> Scores:
    rows, spans = setup.corpus.validation, setup.corpus.by_source
    assert rows is not None
    by_source: dict[str, Metrics] = {
        name: evaluate(trainer, rows.select(span, keep_in_memory=True), f"source_{number}")
        for number, (name, span) in enumerate(spans.items() if len(spans) > 1 else (), 1)
    }
    scores = Scores(evaluate(trainer), before, by_source=by_source)
    if setup.log_frequencies is not None and trainer.args.should_save:
        collator = setup.collator.fixed(getattr(setup.collator.randomness, "seed", 0))
        collator.label_pad = IGNORE_INDEX
        scores.baseline = summary.frequency_baseline(setup.log_frequencies, rows, collator)
    return scores


def write_results(folder: Path, **results: Metrics) -> None:
    """A file for each kind of result, and all_results.json, as `Trainer.save_metrics` has them."""
    combined = folder / "all_results.json"
    everything = json.loads(combined.read_bytes()) if combined.exists() else {}
    for metrics in results.values():
        everything.update(metrics)
    for kind, metrics in (results | {"all": everything}).items():
        (folder / f"{kind}_results.json").write_text(json.dumps(metrics, indent=4, sort_keys=True))
