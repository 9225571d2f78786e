"""What an audit found, as estimates and as a table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..masking import Treatment
from ..ragged import Array
from .tables import table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Estimate(NamedTuple):
    """A share and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of_ratio(cls, parts: Array, wholes: Array) -> Estimate:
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

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        margin = 50 * (self.high - self.low)
        return "-" if np.isnan(self.value) else f"{self.value:.2%} ± {margin:.2f}"


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The delivered rates of one collator. It prints as a table."""

    name: str
    expected_rate: float
    eligible: Array  # (sequences,) tokens that could be targets
    treated: Array  # (sequences, treatment) targets, by what the model is shown
    specials_chosen: int
    specials_inserted: int
    run_lengths: dict[int, int]  # length of a run of neighbouring targets -> how many
    seconds_per_batch: float
    by_weight: dict[str, Estimate] = field(default_factory=dict)  # the rate at each weight

    @property
    def targets(self) -> Array:
        return self.treated.sum(1)

    @property
    def rate(self) -> Estimate:
        return Estimate.of_ratio(self.targets, self.eligible)

    @property
    def masked(self) -> Estimate:
        return self.share(Treatment.MASKED)

    @property
    def random(self) -> Estimate:
        return self.share(Treatment.RANDOM)

    @property
    def kept(self) -> Estimate:
        return self.share(Treatment.KEPT)

    def share(self, treatment: Treatment) -> Estimate:
        return Estimate.of_ratio(self.treated[:, treatment], self.targets)

    @property
    def sequence_rates(self) -> Array:
        """The rate in each sequence that has an eligible token."""
        return self.targets[self.eligible > 0] / self.eligible[self.eligible > 0]

    @property
    def without_target(self) -> int:
        """The sequences that could have had a target and got none."""
        return int(np.count_nonzero(self.sequence_rates == 0))

    @property
    def findings(self) -> list[str]:
        """What deserves a look, in words."""
        rate, expected, found = self.rate, self.expected_rate, []
        slack = 0.005 + (rate.high - rate.low)
        if abs(rate.value - expected) > slack:
            found.append(f"selects {rate.value:.1%} of the tokens, not {expected:.1%}")
            if abs(rate.value - NormalDist().cdf(expected)) < 2 * slack:
                found[0] += f", as `torch.randn(...) < {expected:g}` does in place of `torch.rand`"
        if self.specials_chosen:
            found.append("makes targets of special tokens or padding")
        return found

    def plot(self) -> Figure:
        return Comparison({self.name: self}).plot()

    def __repr__(self) -> str:
        return repr(Comparison({self.name: self}))


class Comparison(dict[str, Audit]):
    """Audits by name. They print side by side."""

    def plot(self) -> Figure:
        from .plots import plot_audits

        return plot_audits(self)

    def __repr__(self) -> str:
        rows = [["", *map(str, self)]]
        rows += [[title, *(str(cell(a)) for a in self.values())] for title, cell in _ROWS.items()]
        for weight in dict.fromkeys(key for audit in self.values() for key in audit.by_weight):
            cells = (str(audit.by_weight.get(weight, "-")) for audit in self.values())
            rows.append([f"rate at weight {weight}", *cells])
        lines = [table(rows)]
        lines += [f"! {name} {found}." for name, audit in self.items() for found in audit.findings]
        return "\n".join(lines)


def _spread(audit: Audit, *percentiles: int) -> str:
    if not len(audit.sequence_rates):
        return "-"
    return " to ".join(f"{rate:.1%}" for rate in np.percentile(audit.sequence_rates, percentiles))


def _runs(audit: Audit) -> str:
    if not audit.run_lengths:
        return "-"
    return f"{audit.targets.sum() / sum(audit.run_lengths.values()):.2f}, {max(audit.run_lengths)}"


_ROWS: dict[str, Callable[[Audit], object]] = {
    "sequences": lambda audit: f"{len(audit.eligible):,}",
    "rate (± 95% interval)": lambda audit: audit.rate,
    "  masked": lambda audit: audit.masked,
    "  random": lambda audit: audit.random,
    "  kept": lambda audit: audit.kept,
    "rate in 90% of sequences": lambda audit: _spread(audit, 5, 95),
    "rate in all sequences": lambda audit: _spread(audit, 0, 100),
    "sequences with no target": lambda audit: f"{audit.without_target:,}",
    "special tokens chosen": lambda audit: f"{audit.specials_chosen:,}",
    "special tokens inserted": lambda audit: f"{audit.specials_inserted:,}",
    "run length: mean, longest": _runs,
}
