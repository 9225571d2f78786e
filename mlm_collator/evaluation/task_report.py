"""Accuracy and macro-F1 on a task, with intervals that cover the test examples and the seeds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..ragged import Array
from ..stats import FEWEST_EXAMPLES, Interval, mean_over_seeds, table
from .report import Report

_RESAMPLES = 400


@dataclass(frozen=True, eq=False)
class TaskScore:
    """One model's results. With tags, each word counts."""

    predictions: Array  # (seeds, labels)
    labels: Array
    sizes: Array  # how many of the labels each test example has
    learning_rate: float

    @cached_property
    def resampled(self) -> Array:
        """(metric, seed, test set): the real test set, and then resamples that all models share."""
        rng, count = np.random.default_rng(0), len(self.sizes)
        resamples = _RESAMPLES if count >= FEWEST_EXAMPLES else 0
        draws = [np.ones(count), *rng.multinomial(count, np.full(count, 1 / count), resamples)]
        return np.stack([self._metrics(np.repeat(each, self.sizes)) for each in draws], -1)

    def _metrics(self, weights: Array) -> Array:
        """Macro-F1 is the mean over the labels that the test set has."""
        classes = max(self.labels.max(), self.predictions.max()) + 1
        wanted, values = np.bincount(self.labels, weights, classes), []
        for guesses in self.predictions:
            hits = np.bincount(self.labels, weights * (guesses == self.labels), classes)
            both = wanted + np.bincount(guesses, weights, classes)
            values.append(
                [hits.sum() / wanted.sum(), np.mean(2 * hits[wanted > 0] / both[wanted > 0])]
            )
        return np.transpose(values)

    @property
    def accuracy(self) -> Interval:
        return mean_over_seeds(self.resampled[0])

    @property
    def macro_f1(self) -> Interval:
        return mean_over_seeds(self.resampled[1])


@dataclass(frozen=True, eq=False)
class TaskDifference:
    """The second model minus the first, on the same examples and seeds."""

    names: tuple[str, str]
    first: TaskScore
    second: TaskScore

    @property
    def accuracy(self) -> Interval:
        return mean_over_seeds(self.second.resampled[0] - self.first.resampled[0])

    @property
    def macro_f1(self) -> Interval:
        return mean_over_seeds(self.second.resampled[1] - self.first.resampled[1])

    @property
    def winner(self) -> str | None:
        """The name of the model with the higher accuracy, if the difference is clear."""
        return self.names[self.accuracy.value > 0] if self.accuracy.is_clear else None

    @property
    def verdict(self) -> str:
        (first, second), change = self.names, self.accuracy
        if self.winner is None:
            return f"On the task, there is no clear difference between {first} and {second}."
        word, direction = ("better", "higher") if change.value > 0 else ("worse", "lower")
        amount = f"{100 * abs(change.value):.1f} ± {100 * change.margin:.1f} points"
        finding = f"{second} is {word} than {first}: its accuracy is {direction} by {amount}"
        return f"On the task, {finding}."


@dataclass(frozen=True, repr=False, eq=False)
class TaskReport(Report[TaskScore, TaskDifference]):
    """Each model's `accuracy` and `macro_f1` by its name. It prints as a table."""

    train_examples: int
    test_examples: int
    steps: int

    def difference(self, first: str, second: str) -> TaskDifference:
        return TaskDifference((first, second), self[first], self[second])

    @property
    def verdict(self) -> str:
        first = next(iter(self))
        alone = f"On the task, the accuracy of {first} is {self[first].accuracy:.1%}."
        return super().verdict or alone

    def __repr__(self) -> str:
        first = next(iter(self))
        rows = [["(± 95% interval)", "accuracy", "macro-F1", "learning rate"]]
        for name, each in self.items():
            rows.append(
                [name, f"{each.accuracy:.1%}", f"{each.macro_f1:.1%}", f"{each.learning_rate:.2g}"]
            )
        for name, change in self.differences.items():
            rows.append(
                [f"{name} - {first}", f"{change.accuracy:+.1%}", f"{change.macro_f1:+.1%}", ""]
            )
        method = (
            f"{self.train_examples:,} training and {self.test_examples:,} test examples, "
            f"{self.steps:,} steps, {len(self[first].predictions)} seed(s)"
        )
        return f"{method}\n{table(rows)}\n\n{self.verdict}"
