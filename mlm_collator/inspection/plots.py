"""Audits and comparisons as pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..masking import Treatment

if TYPE_CHECKING:
    from .differences import Difference
    from .report import Audit


def plot_audits(audits: Mapping[str, Audit]) -> Figure:
    """Three panels: the rate in each sequence, the split of the targets, and their runs."""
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
        runs.plot(list(audit.run_lengths), counts / max(counts.sum(), 1), "o-", ms=3, color=colour)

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


def plot_differences(differences: Sequence[Difference]) -> Figure:
    """A row for each pair: the change in loss with its interval, and the tokens that moved most."""
    figure, rows = plt.subplots(
        len(differences), 2, figsize=(9, 4 * len(differences)), squeeze=False, layout="constrained"
    )
    plt.close(figure)
    for (overall, tokens), difference in zip(rows, differences, strict=True):
        (first, second), loss = difference.names, difference.loss
        margin = loss.margin if np.isfinite(loss.margin) else None
        overall.errorbar(0, loss.value, margin, fmt="o", capsize=8)
        overall.axhline(0, color="grey", linewidth=0.8)
        overall.set(xticks=[], ylabel="change in loss (nats), with its 95% interval")
        overall.set_title(f"{second} less {first}: {loss:+.3f}", parse_math=False, wrap=True)

        changes = [*difference.gained(), *reversed(difference.lost())]
        colours = ["C0" if change.loss < 0 else "C3" for change in changes]
        tokens.barh(range(len(changes)), [change.loss for change in changes], color=colours)
        tokens.set_yticks(range(len(changes)), [c.token for c in changes], parse_math=False)
        tokens.invert_yaxis()
        tokens.set(xlabel="change in loss (nats)", title="Tokens that gained and lost most")
        for axes in (overall, tokens):
            axes.spines[["top", "right"]].set_visible(False)
    return figure
