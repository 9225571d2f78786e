"""loss.png: the training loss, and the held-out loss of each source, through a run's phases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

_DRAWN_SOURCES = 7  # with more, the colours would repeat


def loss_figure(
    history: list[dict[str, Any]],
    baseline: float | None,
    kept: int,
    sources: Sequence[str],
    later_phases: Sequence[int],
) -> Figure:
    """Plot the loss by step.

    Args:
        history: Trainer's logs.
        baseline: The loss of guessing by frequency.
        kept: The step whose weights were saved.
        sources: The names under which their held-out losses were logged.
        later_phases: The step after which each but the first began.
    """
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()

    def draw(name: str, label: str, style: str, **looks: Any) -> dict[int, float]:
        # The closing evaluation is logged at the last step, even if it is of an earlier checkpoint.
        points = {entry["step"]: entry[name] for entry in reversed(history) if name in entry}
        if points:
            steps, losses = zip(*sorted(points.items()), strict=True)
            axes.plot(steps, losses, style, label=label.replace("$", r"\$"), **looks)
        return points

    draw("loss", "training", "-", color="C0")
    validation = draw("eval_loss", "validation", "o", color="C1")
    for number, name in enumerate(sources[:_DRAWN_SOURCES], 3):
        draw(f"eval_{name}_loss", f"validation: {name}", ".-", color=f"C{number}")
    if 0 in validation:
        axes.axhline(validation[0], color="C1", linestyle=":", label="before training")
    if kept < max(validation, default=0):
        axes.axvline(kept, color="C2", linewidth=0.8, label=f"kept: step {kept:,}")
    for number, step in enumerate(later_phases):
        label = None if number else "a new phase"
        axes.axvline(step, color="lightgrey", linewidth=1, zorder=0, label=label)
    low, high = axes.get_ylim()
    # Far above an adapted model's loss, it would flatten the curve.
    if baseline is not None and (0 not in validation or baseline < 2 * high - low):
        axes.axhline(baseline, color="grey", linestyle="--", label="guessing by frequency")
    axes.set(xlabel="step", ylabel="loss at the targets (nats)")
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
