"""What `evaluate_task` returns, with intervals that cover the test examples and the seeds."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

from ...ragged import Array
from ...stats import Interval, mean_over_seeds, table
from ..report import Report
from .metrics import CORRELATIONS

_TITLES = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "entity_f1": "entity F1",
    "spearman": "Spearman correlation",
    "pearson": "Pearson correlation",
}


@dataclass(frozen=True, eq=False)
class Intervals:
    """Has an `Interval` under the name of each of its metrics, such as `accuracy`."""

    # By metric: (seeds, test sets). The real test set comes first, and then its resamples.
    values: dict[str, Array]

    def __getattr__(self, name: str) -> Interval:
        if name not in _TITLES:
            raise AttributeError(name)
        if name not in self.values:
            raise AttributeError(f"This task has no {name}, but {' and '.join(self.values)}.")
        return mean_over_seeds(self.values[name], *self._range(name))

    def _range(self, metric: str) -> tuple[float, float]:
        return (-1, 1) if metric in CORRELATIONS else (0, 1)

    def as_json(self) -> dict[str, Any]:
        facts = {}
        for metric, values in self.values.items():
            interval = getattr(self, metric)._asdict()
            facts[metric] = {k: v if math.isfinite(v) else None for k, v in interval.items()}
            facts[metric]["seeds"] = values[:, 0].tolist()
        return facts


@dataclass(frozen=True, eq=False)
class TaskScore(Intervals):
    """One model's results."""

    learning_rate: float


@dataclass(frozen=True, eq=False)
class TaskDifference(Intervals):
    """The second model minus the first, on the same examples and seeds."""

    names: tuple[str, str]

    @classmethod
    def of(cls, names: tuple[str, str], first: TaskScore, second: TaskScore) -> TaskDifference:
        return cls({name: second.values[name] - first.values[name] for name in first.values}, names)

    def _range(self, metric: str) -> tuple[float, float]:
        lowest, highest = super()._range(metric)
        return lowest - highest, highest - lowest

    @property
    def metric(self) -> str:
        return next(iter(self.values))

    @property
    def winner(self) -> str | None:
        """The name of the model that is better by the task's metric, if that is clear."""
        (first, second), change = self.names, getattr(self, self.metric)
        if not change.is_clear:
            return None
        return second if change.value > 0 else first

    @property
    def verdict(self) -> str:
        (first, second), change = self.names, getattr(self, self.metric)
        if not math.isfinite(change.margin):
            return (
                f"On the task, {first} and {second} cannot be told apart without an interval, "
                "which takes two seeds and five test texts."
            )
        if self.winner is None:
            return f"On the task, there is no clear difference between {first} and {second}."
        word, direction = ("better", "higher") if change.value > 0 else ("worse", "lower")
        amount = f"{100 * abs(change.value):.1f} ± {100 * change.margin:.1f} points"
        if self.metric in CORRELATIONS:
            amount = f"{abs(change.value):.3f} ± {change.margin:.3f}"
        finding = f"its {_TITLES[self.metric]} is {direction} by {amount}"
        return f"On the task, {second} is {word} than {first}: {finding}."


@dataclass(frozen=True, repr=False, eq=False)
class TaskReport(Report[TaskScore, TaskDifference]):
    """Each model's scores by its name. It prints as a table."""

    description: str
    notes: list[str]  # what was read, and what was cut or left out
    baseline: dict[str, float]  # the scores of always guessing the commonest training label
    train_examples: int
    test_examples: int
    steps: int

    @property
    def metric(self) -> str:
        """The one that chose the learning rates and gives the verdict."""
        return next(iter(self.baseline))

    @property
    def seeds(self) -> int:
        return len(next(iter(self.values())).values[self.metric])

    def difference(self, first: str, second: str) -> TaskDifference:
        return TaskDifference.of((first, second), self[first], self[second])

    @property
    def verdict(self) -> str:
        if self.differences:
            return super().verdict
        (name,) = self
        value = _cell(self.metric, getattr(self[name], self.metric))
        return f"On the task, the {_TITLES[self.metric]} of {name} is {value}."

    def to_json(self) -> str:
        """Each seed's scores and their intervals, the chosen rates, the sizes and the baseline."""
        facts = {
            "task": self.description,
            "read": self.notes,
            "metric": self.metric,
            "train_examples": self.train_examples,
            "test_examples": self.test_examples,
            "steps": self.steps,
            "seeds": self.seeds,
            "commonest_label": self.baseline,
            "models": {
                name: {"learning_rate": score.learning_rate, **score.as_json()}
                for name, score in self.items()
            },
            "differences": {name: each.as_json() for name, each in self.differences.items()},
            "verdict": self.verdict,
        }
        return json.dumps(facts, indent=2)

    def __repr__(self) -> str:
        metrics, first = list(self.baseline), next(iter(self))
        rows = [["(95% interval)", *(_TITLES[metric] for metric in metrics), "learning rate"]]
        guessing = [_number(metric, value) for metric, value in self.baseline.items()]
        rows.append(["the commonest label", *guessing, ""])
        for name, score in self.items():
            cells = [_cell(metric, getattr(score, metric)) for metric in metrics]
            rows.append([name, *cells, f"{score.learning_rate:.2g}"])
        for name, change in self.differences.items():
            cells = [_cell(metric, getattr(change, metric), sign="+") for metric in metrics]
            rows.append([f"{name} - {first}", *cells, ""])
        lines = [
            f"The task: {self.description}, judged by {_TITLES[self.metric]}.",
            *self.notes,
            f"{self.train_examples:,} training and {self.test_examples:,} test examples, "
            f"{self.steps:,} steps, {self.seeds} seed(s)",
            table(rows),
            "",
            self.verdict,
        ]
        return "\n".join(lines)


def _number(metric: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.3f}" if metric in CORRELATIONS else f"{value:{sign}.1%}"


def _cell(metric: str, interval: Interval, sign: str = "") -> str:
    value, low, high = (_number(metric, each, sign) for each in interval)
    if not math.isfinite(interval.margin):
        return value
    return f"{value} ({low.removesuffix('%')} to {high.removesuffix('%')})"
