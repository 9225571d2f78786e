"""The metrics of an evaluation, from running sums: no logits are kept.

Sums are kept by example and by token, so that two models can be paired, and by treatment.
"""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.reading import to_numpy
from ..calling import Inputs
from ..collators.base import Collator
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS
from ..fast.loss.cross_entropy import Scores
from ..masking import Treatment
from ..ragged import Array
from ..stats import Interval, mean_per_token


@dataclass(frozen=True, eq=False)
class Sums:
    """For each of the ascending `keys`, sums over its targets."""

    keys: Array
    targets: Array  # or the sum of their loss weights
    losses: Array
    correct: Array

    @classmethod
    def by_key(cls, keys: Array, *columns: Array) -> Sums:
        distinct, owners = np.unique(keys, return_inverse=True)
        return cls(distinct, *(np.bincount(owners, each, len(distinct)) for each in columns))

    @classmethod
    def joined(cls, parts: Iterable[Sums]) -> Sums:
        by_column = zip(*(vars(part).values() for part in parts), strict=True)
        return cls.by_key(*map(np.concatenate, by_column))

    def has_the_targets_of(self, other: Sums) -> bool:
        return np.array_equal(self.keys, other.keys) and np.array_equal(self.targets, other.targets)


@dataclass(frozen=True, eq=False)
class Measurement:
    """A model's losses and right guesses, summed by example and by token.

    An example is identified by its tokens, so its order, its rank and its copies cannot matter.
    """

    examples: Sums
    tokens: Sums

    @classmethod
    def of_batch(
        cls, batch: Mapping[str, Any], losses: Any, guesses: Any, *, in_place: bool = True
    ) -> Measurement:
        """Measure one masked batch. `losses` and `guesses` have a value for each target.

        If its labels are not `in_place`, an example is identified by its masked inputs.
        """
        shown, labels = to_numpy(batch["input_ids"]), to_numpy(batch["labels"])
        scored = labels != IGNORE_INDEX
        originals = (np.where(scored, labels, shown) if in_place else shown).astype(np.int64)
        mask = batch.get("attention_mask", ())
        real = to_numpy(mask) != 0 if np.shape(mask) == shown.shape else np.ones(shown.shape, bool)
        keys = np.array([_key(row[kept]) for row, kept in zip(originals, real, strict=True)])
        wanted = labels[scored]
        weights = to_numpy(batch.get(LOSS_WEIGHTS, scored))[scored].astype(float)
        correct = np.where(to_numpy(guesses) == wanted, weights, 0)
        columns = (weights, weights * to_numpy(losses), correct)
        return cls(Sums.by_key(keys[scored.nonzero()[0]], *columns), Sums.by_key(wanted, *columns))

    @classmethod
    def joined(cls, parts: Iterable[Measurement]) -> Measurement:
        examples, tokens = zip(*((part.examples, part.tokens) for part in parts), strict=True)
        return cls(Sums.joined(examples), Sums.joined(tokens))

    @cached_property
    def loss(self) -> Interval:
        """The mean cross-entropy at the targets, in nats."""
        return mean_per_token(self.examples.losses, self.examples.targets)

    @cached_property
    def accuracy(self) -> Interval:
        return mean_per_token(self.examples.correct, self.examples.targets)

    def pairs_with(self, other: Measurement) -> bool:
        same_examples = self.examples.has_the_targets_of(other.examples)
        return same_examples and self.tokens.has_the_targets_of(other.tokens)

    def save(self, path: Path) -> None:
        parts = asdict(self).items()
        np.savez(path, **{f"{by}.{name}": sums[name] for by, sums in parts for name in sums})

    @classmethod
    def load(cls, path: Path) -> Measurement:
        with np.load(path) as saved:
            arrays = list(saved.values())
        return cls(Sums(*arrays[:4]), Sums(*arrays[4:]))


class Ledger:
    """Adds up measurements, in memory that grows with the examples and not with the targets."""

    def __init__(self) -> None:
        self.parts: list[Measurement] = []
        self._loose = 0  # the parts that have not been joined

    def add(self, part: Measurement) -> None:
        self.parts.append(part)
        self._loose += 1
        if self._loose == 256:
            self.parts[-self._loose :] = [Measurement.joined(self.parts[-self._loose :])]
            self._loose = 0


def _key(ids: Array) -> np.int64:
    return np.frombuffer(hashlib.blake2b(ids.tobytes(), digest_size=8).digest(), "<i8")[0]


class TreatmentSums:
    """For each treatment: the targets, their weight, and their weighted losses and right guesses.

    Labels that are not `in_place` have no treatment. If they have `marks`, which are the sentinels
    and then the closing token, the others are the hidden text, and count as masked.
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
        wanted = labels[scored]
        weights = batch.get(LOSS_WEIGHTS, scored).cpu()[scored].double()
        if self.in_place and labels.shape == batch["input_ids"].shape:
            shown = batch["input_ids"].cpu()[scored]
            kept = shown == wanted
            masked = torch.zeros_like(kept) if self._mask_id is None else shown == self._mask_id
        else:
            kept = self._is_mark(labels, batch["input_ids"].cpu())[scored]
            masked = ~kept
        treatments = torch.where(kept, Treatment.KEPT.value, Treatment.RANDOM.value)
        treatments.masked_fill_(masked, Treatment.MASKED.value)
        correct = torch.where(guesses.cpu() == wanted, weights, 0)
        scores = [torch.ones_like(weights), weights, weights * losses.cpu(), correct]
        self.sums.index_add_(0, treatments, torch.stack(scores, dim=1))

    def _is_mark(self, labels: Tensor, inputs: Tensor) -> Tensor:
        """ByT5's sentinels are bytes of text too. As a sentinel, an id is once in the inputs."""
        marks = torch.isin(labels, self._marks)
        rows, places = torch.isin(labels, self._marks[:-1]).nonzero(as_tuple=True)
        marks[rows, places] = (inputs[rows] == labels[rows, places, None]).sum(1) == 1
        return marks

    def metrics(self) -> dict[str, float]:
        metrics = _means("", *self.sums.sum(0).tolist())
        told: list[Treatment] = []  # those that can be told apart
        if self._mask_id is not None:
            told = list(Treatment)
        elif len(self._marks):
            told = [Treatment.MASKED]
        for treatment in told:
            if self.sums[treatment, 0]:
                metrics |= _means(f"{treatment.name.lower()}_", *self.sums[treatment].tolist())
        return metrics


def sums_for(collator: Collator) -> TreatmentSums:
    if collator.keeps_positions:
        return TreatmentSums(collator.vocabulary.mask_id)
    return TreatmentSums(None, in_place=False, marks=collator.plan.marks)


class Evaluation:
    """One rank's part of an evaluation."""

    def __init__(self, tally: TreatmentSums) -> None:
        self._sums_by_treatment = tally
        self._ledger = Ledger()
        self._lined_up = True  # every batch's logits have matched its labels
        self._loss, self._weight = 0.0, 0.0
        self._second_heads_loss, self._rows = 0.0, 0

    @property
    def has_targets(self) -> bool:
        return self._weight > 0

    def add_second_head(self, mean_loss: float, rows: int) -> None:
        self._second_heads_loss += mean_loss * rows
        self._rows += rows

    def add(self, mean_loss: float, weight: float, scores: Scores | None, batch: Inputs) -> None:
        """`weight` is that of the batch's targets."""
        self._loss += mean_loss * weight
        self._weight += weight
        if scores is None or scores.guesses is None:
            self._lined_up = False
            return
        losses, guesses = scores.losses.float(), scores.guesses
        in_place = (
            self._sums_by_treatment.in_place and batch["labels"].shape == batch["input_ids"].shape
        )
        self._sums_by_treatment.add(losses, guesses, batch)
        self._ledger.add(Measurement.of_batch(batch, losses, guesses, in_place=in_place))

    @staticmethod
    def metrics(ranks: list[Evaluation]) -> dict[str, float]:
        """The loss that trains, and the metrics of the logits if they lined up with the labels."""
        weight, rows = sum(rank._weight for rank in ranks), sum(rank._rows for rank in ranks)
        tally = copy.copy(ranks[0]._sums_by_treatment)
        tally.sums = torch.stack([rank._sums_by_treatment.sums for rank in ranks]).sum(0)
        loss = sum(rank._loss for rank in ranks) / weight
        loss += sum(rank._second_heads_loss for rank in ranks) / max(rows, 1)
        of_logits = tally.metrics() if all(rank._lined_up for rank in ranks) else {}
        return {"targets": round(weight)} | of_logits | {"loss": loss}

    @staticmethod
    def measurement(ranks: list[Evaluation]) -> Measurement | None:
        if not all(rank._lined_up for rank in ranks):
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
