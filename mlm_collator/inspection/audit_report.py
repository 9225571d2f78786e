"""What an audit found, as estimates and as a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..masking import Treatment
from ..ragged import Array
from ..stats import Share, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Delivered(NamedTuple):
    """What one denoiser did."""

    share: float  # of the sequences
    rate: Share
    mean_span_length: float  # empty spans included

    def __str__(self) -> str:
        rate, length = self.rate.value, self.mean_span_length
        return f"{self.share:.1%} of sequences: {rate:.1%} in spans of {length:.1f}"


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The delivered rates of one collator. It prints as a table."""

    name: str
    read: str  # how many examples there were, and how many were cut
    expected_rate: float
    eligible: Array  # (sequences,) tokens that could be targets
    treated: Array  # (sequences, treatment) targets, by what the model is shown
    specials_chosen: int
    specials_inserted: int
    run_lengths: dict[int, int]  # length of a run of neighbouring targets -> how many
    seconds_per_batch: float
    by_weight: dict[str, Share] = field(default_factory=dict)  # the rate at each weight
    by_denoiser: dict[str, Delivered] = field(default_factory=dict)

    @property
    def targets(self) -> Array:
        return self.treated.sum(1)

    @property
    def rate(self) -> Share:
        return Share.of_ratio(self.targets, self.eligible)

    @property
    def masked(self) -> Share:
        return self.share(Treatment.MASKED)

    @property
    def random(self) -> Share:
        return self.share(Treatment.RANDOM)

    @property
    def kept(self) -> Share:
        return self.share(Treatment.KEPT)

    def share(self, treatment: Treatment) -> Share:
        return Share.of_ratio(self.treated[:, treatment], self.targets)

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
        return plot_audits(self)

    def __repr__(self) -> str:
        rows = [["", *map(str, self)]]
        rows += [[title, *(str(cell(a)) for a in self.values())] for title, cell in _ROWS.items()]
        for title, name in (("rate at weight", "by_weight"), ("denoiser", "by_denoiser")):
            parts = [getattr(audit, name) for audit in self.values()]
            for key in dict.fromkeys(key for part in parts for key in part):
                rows.append([f"{title} {key}", *(str(part.get(key, "-")) for part in parts)])
        lines = [*dict.fromkeys(audit.read for audit in self.values()), table(rows)]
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


def plot_audits(audits: Mapping[str, Audit]) -> Figure:
    """Three panels: the rate in each sequence, the split of the targets, and their runs."""
    import matplotlib.pyplot as plt  # only now, as it takes a second
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure, (rates, split, runs) = plt.subplots(
        1, 3, figsize=(12, 3.6), width_ratios=(3, 4, 2.5), layout="constrained"
    )
    plt.close(figure)  # a notebook shows what is returned, and would show an open figure again
    highest = max(np.percentile([0, *audit.sequence_rates], 99.5) for audit in audits.values())
    bins = np.arange(-0.005, highest + 0.03, 0.01)
    width = 0.8 / len(audits)
    for index, audit in enumerate(audits.values()):
        colour, each = f"C{index}", audit.sequence_rates
        weights = np.full(len(each), 1 / max(len(each), 1))
        # Outlines, each thinner than the last, so that equal ones neither hide nor blend.
        thickness = 1 + 2.5 * (len(audits) - 1 - index) / len(audits)
        rates.hist(each, bins, weights=weights, histtype="step", color=colour, linewidth=thickness)

        shares = [audit.share(treatment) for treatment in Treatment]
        places = np.arange(len(shares)) - 0.4 + width * (index + 0.5)
        errors = [(share.high - share.low) / 2 for share in shares]
        bars = split.bar(places, list(map(float, shares)), width, yerr=errors, color=colour)
        split.bar_label(bars, [f"{100 * share.value:.1f}" for share in shares], fontsize=7)

        counts = np.array(list(audit.run_lengths.values()))
        looks = {"color": colour, "linewidth": thickness, "markersize": 2 + 2 * thickness}
        runs.plot(list(audit.run_lengths), counts / max(counts.sum(), 1), "o-", **looks)

    rates.set(xlabel="targets per eligible token", ylabel="sequences", title="Rate in a sequence")
    rates.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    split.set_xticks(range(len(Treatment)), [treatment.name.lower() for treatment in Treatment])
    split.set(ylabel="targets", title="What the model is shown")
    runs.set(xlabel="neighbouring targets", ylabel="share of runs", yscale="log", title="Runs")
    runs.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (rates, split):
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in (rates, split, runs):
        axes.spines[["top", "right"]].set_visible(False)
    legend = split.legend(runs.lines, [str(name) for name in audits], frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
