"""A batch as `MLMTrainer` needs it. All that depends on its values is worked out on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..calling import Inputs
from ..collators.guards import (
    UNWEIGHTED,
    WeightedLabels,
    label_pad_of,
    repadded,
    unguarded,
    weighted,
)
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS, other_label_columns
from ..fast.batch_layout import BatchLayout, batch_to, to_device
from ..fast.loss.batch_loss import scored_labels, target_weights, with_a_target
from ..fast.runner import ModelRunner
from ..models.predict import check_ids_fit


class PreparedBatch(dict[str, Any]):
    """As a dict, it is the collator's batch, which is what Trainer and a subclass expect to see.

    Attributes:
        inputs: Plain tensors on the device. The labels hold -100 wherever no loss counts.
        layout: Where the tokens, sequences and targets lie.
        own_loss: What the model's loss was when this was prepared.
        targets: Their number, or the sum of their loss weights.
        rows: Those that a second head learns from.
        count: What a loss gets as `num_items_in_batch`, so that its sum divided by it is its mean.
    """

    def __init__(
        self, batch: Inputs, runner: ModelRunner, device: torch.device, *, keeps_labels: bool
    ) -> None:
        """With `keeps_labels`, none is dropped that the model's own loss would not count."""
        super().__init__(batch)
        if WeightedLabels.is_on(batch["labels"]) and LOSS_WEIGHTS not in batch:
            raise ValueError(UNWEIGHTED)
        plain = unguarded(batch)
        if plain["input_ids"].is_cpu:  # on a GPU, an id with no embedding would end the process
            check_ids_fit(runner.inner, int(plain["input_ids"].max()))
        self.label_pad = label_pad_of(batch["labels"]) if runner.passes_guards_on else IGNORE_INDEX
        self.own_loss = runner.own_loss(plain, self.label_pad)
        if not keeps_labels:
            plain["labels"] = scored_labels(plain, self.own_loss)

        count = target_weights(plain).sum()
        self.targets, self.rows = float(count), _labelled_rows(plain)
        self.on_host = plain
        if not self.targets:  # a mean over no target is NaN, so it gets one that will weigh nothing
            plain = _with_a_stand_in_target(plain, self.label_pad)
            count = torch.ones_like(count)
        self.layout = BatchLayout.of(plain)
        self.inputs, self.count = batch_to(plain, device), to_device(count, device)
        self._forms = [_Snapshot(self), _Snapshot(self.inputs)]

    def is_in(self, inputs: Inputs) -> bool:
        """Whether `inputs` are a form of this batch that it handed out, with nothing changed."""
        return any(form.matches(inputs) for form in self._forms)

    def for_users_code(self, runner: ModelRunner) -> dict[str, Any]:
        """Inputs that an override of `compute_loss` may hand to any model and any loss."""
        labels = self.inputs["labels"]
        guarded = weighted(labels) if LOSS_WEIGHTS in self else repadded(labels, self.label_pad)
        inputs = runner.with_dense_mask(self.inputs | {"labels": guarded}, self.layout)
        self._forms.append(_Snapshot(inputs))
        return inputs


class _Snapshot:
    def __init__(self, inputs: Inputs) -> None:
        self._values = dict(inputs)
        self._versions = [*map(compat.writes_to, inputs.values())]

    def matches(self, inputs: Inputs) -> bool:
        own = self._values
        is_same = own.keys() == inputs.keys() and all(inputs[name] is own[name] for name in own)
        return is_same and self._versions == [*map(compat.writes_to, own.values())]


def _with_a_stand_in_target(batch: Inputs, label_pad: int) -> dict[str, Any]:
    labels = with_a_target(batch["labels"], label_pad)
    weights = {LOSS_WEIGHTS: (labels != IGNORE_INDEX).float()} if LOSS_WEIGHTS in batch else {}
    return {**batch, "labels": labels, **weights}


def _labelled_rows(batch: Inputs) -> int:
    """The rows that have a second head's label. If it has one for each token, those tokens."""
    columns = [batch[name] for name in other_label_columns(batch)]
    counts = [int((each != IGNORE_INDEX).sum()) for each in columns if isinstance(each, Tensor)]
    return max(counts, default=len(batch["labels"]))


def check_batch(batch: Mapping[str, Any]) -> None:
    if batch.get("labels") is None:
        raise ValueError("The batch has no labels. Pass data_collator=MLMCollator(tokenizer).")
    if "input_ids" not in batch:
        raise ValueError("The batch has no input_ids. MLMTrainer trains models of tokens.")
    if not torch.is_tensor(batch["labels"]):
        raise ValueError('MLMTrainer needs torch tensors. Set return_tensors="pt".')


def without_labels(batch: Inputs, rows: Tensor) -> dict[str, Any]:
    """The batch with no label of any head in the `rows` that are true, which only fill it up."""

    def blanked(labels: Tensor) -> Tensor:
        by_row = rows.to(labels.device).reshape(-1, *[1] * (labels.ndim - 1))
        return labels.masked_fill(by_row, IGNORE_INDEX)

    names = batch.keys() & {"labels", *other_label_columns(batch)}
    classes = [n for n in names if torch.is_tensor(batch[n]) and not batch[n].is_floating_point()]
    return {**batch, **{name: blanked(batch[name]) for name in classes}}
