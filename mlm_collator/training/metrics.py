"""Evaluation from running sums, so that no logits are kept and batching cannot move a mean."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..collators.base import Collator
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS
from ..inspection.measuring import Ledger, Measurement
from ..masking import Treatment
from ..models.cross_entropy import Scores
from ..models.probing import Inputs


class Tally:
    """For each treatment: the targets, their weight, and their weighted losses and right guesses.

    Labels that are not `in_place` have no treatment. If they have `marks`, such as sentinels, the
    others are the hidden text, and count as masked.
    """

    def __init__(
        self, mask_id: int | None, *, in_place: bool = True, marks: Sequence[int] = ()
    ) -> None:
        self._mask_id, self.in_place, self._marks = mask_id, in_place, torch.tensor(marks)
        self.sums = torch.zeros(len(Treatment), 4, dtype=torch.float64, device="cpu")

    def add(self, losses: Tensor, guesses: Tensor, batch: Inputs) -> None:
        """The losses and the guesses have a value for each target of the batch."""
        labels = batch["labels"].cpu()
        scored = labels != IGNORE_INDEX
        wanted, weights = labels[scored], batch.get(LOSS_WEIGHTS, scored).cpu()[scored].double()
        if self.in_place and labels.shape == batch["input_ids"].shape:
            shown = batch["input_ids"].cpu()[scored]
            kept, masked = (
                shown == wanted,
                shown == (-1 if self._mask_id is None else self._mask_id),
            )
        else:
            masked = ~(kept := torch.isin(wanted, self._marks))
        treatments = torch.where(kept, Treatment.KEPT.value, Treatment.RANDOM.value)
        treatments.masked_fill_(masked, Treatment.MASKED.value)
        scores = [
            torch.ones_like(weights),
            weights,
            weights * losses.cpu(),
            weights * (guesses.cpu() == wanted),
        ]
        self.sums.index_add_(0, treatments, torch.stack(scores, dim=1))

    def metrics(self) -> dict[str, float]:
        metrics = _means("", *self.sums.sum(0).tolist())
        told = [Treatment.MASKED] * bool(len(self._marks)) if self._mask_id is None else Treatment
        for treatment in told:
            if self.sums[treatment, 0]:
                metrics |= _means(f"{treatment.name.lower()}_", *self.sums[treatment].tolist())
        return metrics


def tally_for(collator: Collator) -> Tally:
    if collator.keeps_positions:
        return Tally(collator.vocabulary.mask_id)
    return Tally(None, in_place=False, marks=getattr(collator.plan, "marks", ()))


class Evaluation:
    """One rank's part of an evaluation."""

    def __init__(self, tally: Tally) -> None:
        self._tally, self._ledger, self._lined_up = tally, Ledger(), True
        self._loss, self._weight = 0.0, 0.0

    def add(self, loss: Tensor, weight: Tensor, scores: Scores | None, batch: Inputs) -> None:
        """`weight` is that of the targets of all ranks. The mean of their `loss` is the batch's."""
        if total := float(weight):
            self._loss, self._weight = self._loss + float(loss) * total, self._weight + total
        if scores is None or scores.guesses is None:
            self._lined_up = False
            return
        losses, guesses = scores.losses.float(), scores.guesses
        in_place = self._tally.in_place and batch["labels"].shape == batch["input_ids"].shape
        self._tally.add(losses, guesses, batch)
        self._ledger.add(Measurement.of_batch(batch, losses, guesses, in_place=in_place))

    @staticmethod
    def metrics(ranks: list[Evaluation]) -> dict[str, float]:
        """The loss that trains, and the metrics of the logits if they lined up with the labels."""
        weight, tally = ranks[0]._weight, copy.copy(ranks[0]._tally)
        tally.sums = torch.stack([rank._tally.sums for rank in ranks]).sum(0)
        loss = sum(rank._loss for rank in ranks) / len(ranks) / (weight or 1)
        of_logits = tally.metrics() if all(rank._lined_up for rank in ranks) else {}
        return {"targets": round(weight)} | of_logits | {"loss": loss}

    @staticmethod
    def measurement(ranks: list[Evaluation]) -> Measurement | None:
        if not (ranks[0]._weight and all(rank._lined_up for rank in ranks)):
            return None
        return Measurement.joined(part for rank in ranks for part in rank._ledger.parts)


def _means(
    prefix: str, targets: float, weight: float, loss: float, correct: float
) -> dict[str, float]:
    loss /= weight or 1
    return {
        f"{prefix}loss": loss,
        f"{prefix}perplexity": math.inf if loss > 700 else math.exp(loss),
        f"{prefix}accuracy": correct / (weight or 1),
        f"{prefix}targets": int(targets),
    }
