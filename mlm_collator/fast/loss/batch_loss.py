"""The loss of a batch, for `fast_model`, `MLMTrainer` and `score` alike.

It is the model's own loss, with `loss_weights` and label smoothing applied to its cross-entropy,
as a mean over the batch's targets. It comes from the model's ordinary outputs, or, where the head
ran at the targets only, from what the head made.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import wrap_torch_function
from transformers.utils import ModelOutput

from ...calling import Inputs
from ...columns import IGNORE_INDEX, LOSS_WEIGHTS
from ..batch_layout import BatchLayout, to_device
from ..outputs import TargetOutput, logits_at_targets, loss_in
from .cross_entropy import Scores, score_logits
from .detection import COUNT, OwnLoss

_TINY = 1e-30  # a step with no target has the loss 0, and not 0 / 0


@dataclass
class BatchLoss:
    """Call the model with `inputs()`, and give what it returns to `of`.

    The labels must be `scored_labels`. If the batch has a `num_items_in_batch`, the summed loss is
    divided by that, as a stock Trainer expects.
    """

    own: OwnLoss
    batch: Inputs
    smoothing: float = 0.0
    has_a_target: bool = False  # for certain, which spares the device some work
    scores: Scores | None = field(default=None, init=False)  # if the head ran at the targets only

    def __post_init__(self) -> None:
        own, labels, count = self.own, self.batch["labels"], self.batch.get(COUNT)
        self._weighted = self.batch.get(LOSS_WEIGHTS) is not None
        self._is_target = labels != IGNORE_INDEX
        self._weights = target_weights(self.batch) if self._weighted else self._is_target
        self._reweighs = self._weighted and not own.takes_weights
        self._own_weights = self._is_target if self._reweighs else self._weights  # the model's
        self._labels = labels if self.has_a_target else with_a_target(labels, own.label_pad)
        if own.exists and not own.plain:
            self._check_adjustments()
        if self._weighted and count is not None:
            self._check_count(count)
            count = None
        divisor = self._weights.sum() if count is None else torch.as_tensor(count).reshape(())
        self._divisor = divisor.clamp(min=_TINY)

    def _check_count(self, count: Tensor | int) -> None:
        """It must be this batch's own, as a count of targets cannot weigh several batches."""
        own_counts = self._is_target.sum(), self._weights.sum()
        if not any(math.isclose(count, each, rel_tol=1e-5) for each in own_counts):
            raise ValueError(
                f"With {LOSS_WEIGHTS}, fast_model needs the weight of the whole step, but "
                "num_items_in_batch counts its targets. Use MLMTrainer to accumulate "
                "gradients or to train on several ranks."
            )

    def _check_adjustments(self) -> None:
        problem = f"The loss of {self.own.model_name} is not just the cross-entropy of its logits"
        if self.smoothing:
            raise ValueError(
                f"{problem}, so label smoothing would have to replace it. Set "
                "label_smoothing_factor=0, or smooth the labels in the model."
            )
        if self._reweighs:
            raise ValueError(
                f"{problem}, so {LOSS_WEIGHTS} cannot be applied to it. Give its forward a "
                f"{LOSS_WEIGHTS} argument, and use that."
            )

    def inputs(self) -> dict[str, Any]:
        """Those for which the model's own loss is its mean over this batch."""
        inputs = {**self.batch, "labels": self._labels}
        if self.own.gets_count or inputs.get(COUNT) is not None:
            count = self._own_weights.sum()
            inputs[COUNT] = count.where(count > 0, 1)
        return self.own.accepted(inputs)

    def of(self, outputs: Any) -> Tensor | None:
        """None if the outputs hold neither a loss nor logits for each token."""
        means = loss_in(outputs)
        if isinstance(outputs, TargetOutput):
            return means
        if means is None:
            if isinstance(outputs, ModelOutput) and not any("logits" in name for name in outputs):
                return None  # an encoder's hidden states
            total = self._cross_entropy(outputs, self._weights, self.smoothing)
            return None if total is None else as_token_loss(total / self._divisor)

        # `DataParallel` gives a mean for each replica. Turn them into one sum over the targets.
        own_weights = self._own_weights
        sizes = torch.stack([part.sum() for part in own_weights.chunk(means.numel())])
        sizes = to_device(sizes, means.device)
        total = (torch.where(sizes > 0, means.flatten().float(), 0) * sizes).sum()
        if self.smoothing or self._reweighs:
            # Swap the model's plain cross-entropy for the smoothed or weighted one. Any term that
            # a hook of the user's has added to it keeps its share.
            adjusted = self._cross_entropy(outputs, self._weights, self.smoothing)
            plain = self._cross_entropy(outputs, own_weights, 0)
            if adjusted is None or plain is None:
                return None
            added_per_target = (total - plain) / sizes.sum().clamp(min=_TINY)
            total = adjusted + added_per_target * self._weights.sum()
        mean = total / to_device(self._divisor, total.device)
        return as_token_loss(mean) if self.own.plain else mean

    def _cross_entropy(self, outputs: Any, weights: Tensor, smoothing: float) -> Tensor | None:
        labels = self._labels
        logits = logits_at_targets(outputs, labels, self.own.shift or 0)
        if logits is None:
            return None
        scored = labels != IGNORE_INDEX
        labels, weights = (each[scored].to(logits.device) for each in (labels, weights))
        return score_logits(logits, labels, smoothing, guess=False, weights=weights).total

    def targets_at(self, places: Tensor, slots: int) -> dict[str, Any]:
        """The arguments for scoring the targets whose flat positions are `places`.

        The logits have `slots` rows, of which those after the targets are spare.
        """
        labels, weights = self.batch["labels"].flatten()[places], None
        spare = slots - len(places)
        if self._weighted or spare:
            weights = F.pad(self._weights.flatten()[places].float(), (0, spare))
            labels = F.pad(labels, (0, spare))
        return {"labels": labels, "weights": weights, "smoothing": self.smoothing}

    def of_scores(self, scores: Scores) -> TargetOutput:
        self.scores = scores
        mean = scores.total / to_device(self._divisor, scores.total.device)
        return TargetOutput(as_token_loss(mean))


@wrap_torch_function(lambda mean: (mean,))
def as_token_loss(mean: Tensor) -> Tensor:
    """Does nothing. A `TorchFunctionMode` sees the call, as it would see torch's own loss."""
    return mean


def target_weights(batch: Inputs) -> Tensor:
    """Shaped like the labels: how much each position counts in the loss."""
    scored = batch["labels"] != IGNORE_INDEX
    weights = batch.get(LOSS_WEIGHTS)
    if weights is not None and weights.shape != scored.shape:
        raise ValueError(f"{LOSS_WEIGHTS} must have one number for each label.")
    return scored if weights is None else weights.masked_fill(~scored, 0)


def with_a_target(labels: Tensor, label_pad: int) -> Tensor:
    """A mean over no target is NaN. This gives such a batch one, which must then weigh nothing."""
    labels, last = labels.clone(), (-1,) * labels.ndim
    any_id = 1 if label_pad == 0 else 0
    labels[last] = torch.where((labels != IGNORE_INDEX).any(), labels[last], any_id)
    return labels


def scored_labels(batch: Inputs, own: OwnLoss) -> Tensor:
    """The labels that the loss counts. If logits predict the next token, none predict the first."""
    labels = batch["labels"]
    if not own.shift:
        return labels
    labels = labels.clone()
    labels[:, 0] = IGNORE_INDEX
    if "position_ids" in batch and BatchLayout.of(batch).packed:
        labels[batch["position_ids"] == 0] = IGNORE_INDEX
    return labels
