"""Evaluation from running sums, so that no logits are kept and batching cannot move a mean."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..columns import IGNORE_INDEX
from ..masking import Treatment


def score_rows(
    losses: Tensor,
    guesses: Tensor,
    positions: Tensor,
    ids: Tensor,
    labels: Tensor,
    mask_id: int | None,
) -> Tensor:
    """Results at flat `positions` -> (batch, treatment, [targets, summed loss, correct]).

    The sums stay apart by row, because Accelerate drops by row what it repeated to fill a batch.
    """
    wanted, shown = labels.flatten()[positions], ids.flatten()[positions]
    scores = torch.stack([wanted != IGNORE_INDEX, losses, guesses == wanted], dim=1)
    treatments = torch.where(shown == wanted, Treatment.KEPT.value, Treatment.RANDOM.value)
    if mask_id is not None:
        treatments.masked_fill_(shown == mask_id, Treatment.MASKED.value)
    sums = scores.new_zeros(len(labels), len(Treatment), 3)
    return sums.index_put_((positions // labels.shape[1], treatments), scores, accumulate=True)


class Tally:
    def __init__(self) -> None:
        self._sums = torch.zeros(len(Treatment), 3, dtype=torch.float64, device="cpu")

    def add(self, rows: Tensor) -> None:
        self._sums += rows.cpu().double().sum(0)

    def metrics(self, *, by_treatment: bool) -> dict[str, float]:
        metrics = _means("", *self._sums.sum(0).tolist())
        for treatment, sums in zip(Treatment, self._sums.tolist(), strict=True):
            if by_treatment and sums[0]:
                metrics |= _means(f"{treatment.name.lower()}_", *sums)
        return metrics


def _means(prefix: str, targets: float, loss: float, correct: float) -> dict[str, float]:
    loss /= max(targets, 1)
    return {
        f"{prefix}loss": loss,
        f"{prefix}perplexity": math.inf if loss > 700 else math.exp(loss),
        f"{prefix}accuracy": correct / max(targets, 1),
        f"{prefix}targets": int(targets),
    }
