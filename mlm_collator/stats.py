"""Confidence intervals, tables to print them in, and what a report says of its examples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .ragged import Array

FEWEST_EXAMPLES = 5  # with fewer, resampling says nothing
_RESAMPLES = 2000
_MOST_UNITS = 20_000  # more examples are pooled at random into this many, which keeps the interval


class Interval(NamedTuple):
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low > 0 or self.high < 0

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        if not np.isfinite(self.margin):
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} ± {self.margin:{spec.lstrip('+')}}"

    def __str__(self) -> str:
        return format(self)


class Share(Interval):
    """An interval that prints as a percentage."""

    __slots__ = ()

    @classmethod
    def of_ratio(cls, parts: Array, wholes: Array) -> Share:
        """Sum over sum. The error comes from how sequences differ, as tokens in one are not
        independent: a binomial interval would be far too wide for exact counts."""
        total, count = wholes.sum(), len(wholes)
        if not total:
            return cls(np.nan, np.nan, np.nan)
        value = float(parts.sum() / total)
        if count == 1:
            return cls(value, 0.0, 1.0)
        margin = 1.96 * float(np.std(parts - value * wholes, ddof=1) * np.sqrt(count) / total)
        return cls(value, value - margin, value + margin)

    def __format__(self, spec: str) -> str:
        if spec:
            return super().__format__(spec)
        return "-" if np.isnan(self.value) else f"{self.value:.2%} ± {100 * self.margin:.2f}"


def mean_per_token(sums: Array, tokens: Array) -> Interval:
    """`sums.sum() / tokens.sum()`, given a value of each for every example.

    The tokens of an example rise and fall together, so resampling tokens would promise too much.
    The interval is symmetric, and widened for few examples as Student's t widens the normal one.
    """
    count, value = len(tokens), float(sums.sum() / tokens.sum())
    if count < FEWEST_EXAMPLES:
        return Interval(value, -np.inf, np.inf)
    rng = np.random.default_rng(0)
    if count > _MOST_UNITS:
        pools, count = rng.permutation(count) % _MOST_UNITS, _MOST_UNITS
        sums, tokens = np.bincount(pools, sums), np.bincount(pools, tokens)

    errors = np.empty(_RESAMPLES)
    for at in range(0, _RESAMPLES, 100):
        picks = rng.integers(count, size=(100, count))
        errors[at : at + 100] = sums[picks].sum(1) / tokens[picks].sum(1) - value
    bessel = (count / (count - 1)) ** 0.5
    margin = float(np.quantile(abs(errors), 0.95)) * _student(count) * bessel
    return Interval(value, value - margin, value + margin)


def mean_over_seeds(values: Array, lowest: float, highest: float) -> Interval:
    """`values[seed]` has a metric on the test set, and then on each resample of its examples.

    The interval stays within the metric's range. With one seed or no resample there is none.
    """
    own, resampled = values[:, 0], values[:, 1:].mean(0)
    value, seeds = float(own.mean()), len(own)
    if seeds < 2 or not len(resampled):
        return Interval(value, -np.inf, np.inf)
    by_seeds = _student(seeds) * own.std(ddof=1) / seeds**0.5
    margin = 1.96 * float(np.hypot(by_seeds, resampled.std()))
    return Interval(value, max(value - margin, lowest), min(value + margin, highest))


def _student(count: int) -> float:
    """Student's 95% interval for so many values, over the normal one, to within 2%."""
    return float(np.polyval([1.53, 1.3, 1.44, 1.21, 1], 1 / (count - 1)))


def describe_cut(examples: Any, rows: list[Any], tokenizer: Any, limit: int | None = None) -> str:
    """Says how many examples lose tokens: as texts that became these rows, or at a `limit`."""
    sizes = [len(row["input_ids"] if isinstance(row, Mapping) else row) for row in rows]
    longest = getattr(tokenizer, "model_max_length", None)
    for at, example in enumerate(examples if isinstance(examples, list) else ()):
        if isinstance(example, str) and sizes[at] == longest:
            sizes[at] = len(tokenizer(example, verbose=False)["input_ids"])
            limit = min(limit or longest, longest)
    count = sum(size > limit for size in sizes) if limit else 0
    cut = f"{count:,} cut at {limit:,} tokens" if count else "none cut"
    return f"{len(rows):,} examples, {cut}"


def listed(examples: Any) -> Any:
    """Examples that can be read twice. A dict of columns stays as it is."""
    if isinstance(examples, Mapping):
        return examples
    return [examples] if isinstance(examples, str) else list(examples)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for title, *cells in rows:
        aligned = map(str.rjust, cells, widths[1:])
        lines.append("  ".join([title.ljust(widths[0]), *aligned]))
    return "\n".join(lines)
