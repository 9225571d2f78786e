"""What `compare` found: each model's scores, the paired differences and a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .intervals import Interval, mean_per_token
from .measuring import Measurement
from .tables import table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PRIOR_TARGETS = 10  # tokens rank as if each had this many more targets that did not change


class TokenChange(NamedTuple):
    token: str
    loss: float  # the mean change at its targets
    targets: int


@dataclass(frozen=True, eq=False)
class Difference:
    """The second model less the first, on the very same targets. A negative loss is a gain."""

    names: tuple[str, str]
    first: Measurement
    second: Measurement
    spell: Callable[[int], str] = str

    def __post_init__(self) -> None:
        if not self.first.pairs_with(self.second):
            raise ValueError("The two were not measured on the same examples and masks.")

    @cached_property
    def loss(self) -> Interval:
        first, second = self.first.examples, self.second.examples
        return mean_per_token(second.losses - first.losses, first.targets)

    @cached_property
    def accuracy(self) -> Interval:
        first, second = self.first.examples, self.second.examples
        return mean_per_token(second.correct - first.correct, first.targets)

    @property
    def winner(self) -> str | None:
        """The name of the model with the lower loss, if the difference is clear."""
        return self.names[self.loss.value < 0] if self.loss.is_clear else None

    @property
    def verdict(self) -> str:
        first, second = self.names
        if self.winner is None:
            return f"There is no clear difference between {first} and {second}."
        word, direction = ("better", "lower") if self.loss.value < 0 else ("worse", "higher")
        amount = f"{abs(self.loss.value):.3g} ± {self.loss.margin:.2g}"
        return f"{second} is {word} than {first}: its loss is {direction} by {amount} nats."

    def gained(self, count: int = 8) -> list[TokenChange]:
        """The tokens whose loss fell most. One that was seldom a target must fall further."""
        return self._changes(-1, count)

    def lost(self, count: int = 8) -> list[TokenChange]:
        return self._changes(1, count)

    def _changes(self, sign: int, count: int) -> list[TokenChange]:
        ids, targets = self.first.tokens.keys, self.first.tokens.targets
        changes = self.second.tokens.losses - self.first.tokens.losses
        ranked = np.argsort(-sign * changes / (targets + _PRIOR_TARGETS), kind="stable")[:count]
        return [
            TokenChange(
                self.spell(int(ids[at])), float(changes[at] / targets[at]), int(targets[at])
            )
            for at in ranked
            if sign * changes[at] > 0
        ]

    def token_table(self, count: int = 8) -> str:
        rows = []
        for title, changes in (
            ("gained most", self.gained(count)),
            ("lost most", self.lost(count)),
        ):
            rows += [[title, "loss", "targets"]] * bool(changes)
            rows += [[f"  {c.token}", f"{c.loss:+.3f}", f"{c.targets:,}"] for c in changes]
        return table(rows)


@dataclass(frozen=True, repr=False, eq=False)
class ModelComparison(Mapping[str, Measurement]):
    """Each model's `loss` and `accuracy` by its name. It prints as tables."""

    measurements: dict[str, Measurement]
    seeds: int
    spell: Callable[[int], str] = str

    def __getitem__(self, name: str) -> Measurement:
        return self.measurements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.measurements)

    def __len__(self) -> int:
        return len(self.measurements)

    def difference(self, first: str, second: str) -> Difference:
        return Difference((first, second), self[first], self[second], self.spell)

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """Each later model against the first."""
        first, *others = self
        return {name: self.difference(first, name) for name in others}

    @property
    def verdict(self) -> str:
        return "\n".join(difference.verdict for difference in self.differences.values())

    def plot(self) -> Figure:
        from .plots import plot_differences

        return plot_differences(list(self.differences.values()))

    def __repr__(self) -> str:
        first = next(iter(self))
        rows = [["(± 95% interval)", "loss", "accuracy"]]
        rows += [[name, f"{m.loss:.3f}", f"{m.accuracy:.1%}"] for name, m in self.items()]
        pairs = {f"{name} - {first}": pair for name, pair in self.differences.items()}
        rows += [[name, f"{d.loss:+.3f}", f"{d.accuracy:+.1%}"] for name, d in pairs.items()]
        sums = self[first].examples
        targets = f"{sums.targets.sum():,.0f} targets"
        method = f"{len(sums.keys):,} examples, {self.seeds} mask seed(s), {targets}"
        tokens = [f"{name}\n{text}" for name, d in pairs.items() if (text := d.token_table())]
        return "\n\n".join([f"{method}\n{table(rows)}", *tokens, self.verdict])
