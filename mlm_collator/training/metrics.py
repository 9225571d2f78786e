"""Evaluation from running sums, so that no logits are kept and batching cannot move a mean."""

from __future__ import annotations

import copy
import math

import torch
from torch import Tensor

from ..columns import IGNORE_INDEX
from ..inspection.measuring import Ledger, Measurement
from ..masking import Treatment
from ..models.cross_entropy import Scores
from ..models.probing import Inputs


class Tally:
    """Sums for each treatment: the targets, their cross-entropy, and how many were guessed."""

    def __init__(self, mask_id: int | None) -> None:
        self._mask_id = mask_id
        self.sums = torch.zeros(len(Treatment), 3, dtype=torch.float64, device="cpu")

    def add(self, losses: Tensor, guesses: Tensor, wanted: Tensor, shown: Tensor) -> None:
        """Each has a value for each target. `shown` is the id that the model saw in its place."""
        losses, guesses, wanted, shown = (each.cpu() for each in (losses, guesses, wanted, shown))
        treatments = torch.where(shown == wanted, Treatment.KEPT.value, Treatment.RANDOM.value)
        if self._mask_id is not None:
            treatments.masked_fill_(shown == self._mask_id, Treatment.MASKED.value)
        scores = torch.stack([torch.ones_like(losses), losses, guesses == wanted], dim=1)
        self.sums.index_add_(0, treatments, scores.double())

    def metrics(self) -> dict[str, float]:
        metrics = _means("", *self.sums.sum(0).tolist())
        for treatment, sums in zip(Treatment, self.sums.tolist(), strict=True):
            if self._mask_id is not None and sums[0]:
                metrics |= _means(f"{treatment.name.lower()}_", *sums)
        return metrics


class Evaluation:
    """One rank's part of an evaluation."""

    def __init__(self, mask_id: int | None) -> None:
        self._tally, self._ledger, self._lined_up = Tally(mask_id), Ledger(), True
        self._loss, self._targets = 0.0, 0

    def add(self, loss: Tensor, targets: Tensor, scores: Scores | None, batch: Inputs) -> None:
        """`targets` counts those of all ranks, and the mean of their `loss` is the batch's."""
        if count := int(targets):
            self._loss, self._targets = self._loss + float(loss) * count, self._targets + count
        if scores is None or scores.guesses is None:
            self._lined_up = False
        else:
            ids, labels = batch["input_ids"].cpu(), batch["labels"]
            scored = labels != IGNORE_INDEX
            self._tally.add(scores.losses, scores.guesses, labels[scored], ids[scored])
            self._ledger.add(Measurement.of_batch(batch, scores.losses.float(), scores.guesses))

    @staticmethod
    def metrics(ranks: list[Evaluation]) -> dict[str, float]:
        """The loss that trains, and the metrics of the logits if they lined up with the labels."""
        targets, tally = ranks[0]._targets, copy.copy(ranks[0]._tally)
        tally.sums = torch.stack([rank._tally.sums for rank in ranks]).sum(0)
        loss = sum(rank._loss for rank in ranks) / len(ranks) / max(targets, 1)
        of_logits = tally.metrics() if all(rank._lined_up for rank in ranks) else {}
        return of_logits | {"loss": loss, "targets": targets}

    @staticmethod
    def measurement(ranks: list[Evaluation]) -> Measurement | None:
        if not (ranks[0]._targets and all(rank._lined_up for rank in ranks)):
            return None
        return Measurement.joined(part for rank in ranks for part in rank._ledger.parts)


def _means(prefix: str, targets: float, loss: float, correct: float) -> dict[str, float]:
    loss /= max(targets, 1)
    return {
        f"{prefix}loss": loss,
        f"{prefix}perplexity": math.inf if loss > 700 else math.exp(loss),
        f"{prefix}accuracy": correct / max(targets, 1),
        f"{prefix}targets": int(targets),
    }
