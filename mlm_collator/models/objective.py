"""The one loss of training and evaluation: the model's own, summed over a batch's targets."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..columns import IGNORE_INDEX, LOSS_WEIGHTS, PACKED
from .cross_entropy import Scores, score_logits
from .dense import DenseMask
from .fast import is_fast, paths_of, unwrapped
from .layout import Layout
from .losses import OwnLoss, check_weighable, loss_like
from .outputs import logits_at_targets, loss_in
from .paths import Request
from .probing import Inputs, undisturbed


class Objective:
    """What one model's loss is, read from its first batch, and how to get it for any other.

    `model` is the trainer's own. The wrapper that synchronises the ranks is given with each call.
    """

    def __init__(self, model: nn.Module, first_batch: Inputs, *, fast: bool) -> None:
        self.model, self.fast = model, fast
        self.name = type(unwrapped(model)).__name__
        parameters = inspect.signature(type(unwrapped(model)).forward).parameters
        self._takes_labels = any(
            name == "labels" or each.kind is each.VAR_KEYWORD for name, each in parameters.items()
        )
        self._takes_weights = LOSS_WEIGHTS in parameters
        # T5's decoder has a configuration of its own, in which Trainer does not turn the cache off.
        config = getattr(unwrapped(model), "config", None)
        has_cache = "use_cache" in parameters and getattr(config, "is_encoder_decoder", False)
        self._settings = {"use_cache": False} if has_cache else {}
        self._device = first_batch["input_ids"].device
        self._dense: DenseMask | None = None
        self.own = OwnLoss(exists=False)
        if self._takes_labels:
            with undisturbed(model, self._device):
                self.own = loss_like(self._ordinary, first_batch)
        if self.own.binary:
            raise ValueError(
                f"{self.name} takes its labels for yes or no, and masking gives token ids. Use a "
                "masked-LM class, or wrap it in a module that makes its labels."
            )
        if fast:
            paths_of(model)

    @property
    def shift(self) -> int | None:
        """The logits at i predict the label at i + shift. None if nothing shows that they do."""
        return self.own.shift if self.own.exists else 0

    def _ordinary(self, **inputs: Any) -> object:
        if is_fast(self.model):
            inputs["request"] = Request(Layout.of(inputs | {PACKED: False}), loss_only=False)
        return self.model(**inputs)

    def spelled_out(self, inputs: Inputs, layout: Layout) -> dict[str, Any]:
        """Inputs that any ordinary forward pass takes, with a mask that keeps packed rows apart."""
        plain = {name: values for name, values in inputs.items() if name != PACKED}
        if self._dense is None and "position_ids" in inputs:  # on every rank, whatever its rows
            like = self._features(plain)
            with undisturbed(self.model, self._device):
                self._dense = DenseMask.tried_on(self.model, self._ordinary, like)
        if self._dense is None or not layout.packed:
            return plain
        return self._dense.convert(self.model, plain, layout)

    def outputs(self, model: nn.Module, inputs: Inputs, request: Request) -> Any:
        if not self.fast:
            inputs = self.spelled_out(inputs, request.layout)
            request = Request(replace(request.layout, packed=False), loss_only=False)
        if not (self._takes_weights or (self.fast and request.loss_only)):  # `total` applies them
            inputs = {name: values for name, values in inputs.items() if name != LOSS_WEIGHTS}
        if is_fast(self.model) and not isinstance(model, nn.DataParallel):
            inputs = {**inputs, "request": request}
        return model(**inputs)

    def total(self, model: nn.Module, inputs: Inputs, request: Request) -> tuple[Tensor, Any]:
        """The loss summed over the batch's targets, with their weights, and the model's outputs."""
        if request.smoothing and self.own.exists and not self.own.plain:
            raise ValueError(
                f"The loss of {self.name} is not just the cross-entropy of its logits, so label "
                "smoothing would have to replace it. Set label_smoothing_factor=0, or smooth the "
                "labels in the model."
            )
        labels, weights = inputs["labels"], inputs.get(LOSS_WEIGHTS)
        counts = target_weights(inputs).sum(1)
        ours_to_weigh = weights is not None and not self._takes_weights
        if ours_to_weigh:
            check_weighable(self.own, self.name)
        features = self._features({**inputs, "labels": _with_a_target(labels, counts)})
        if self.own.sparse and not (self.fast and request.loss_only):
            del features["labels"]  # so that there are logits everywhere
        outputs = self.outputs(model, features, request)

        means = loss_in(outputs)
        if means is None or (ours_to_weigh and not _has_scores(outputs)):
            return self._scores(outputs, labels, request.smoothing, weights=weights).total, outputs
        counts = torch.stack([part.sum() for part in counts.chunk(means.numel())])  # by replica
        total = (torch.where(counts > 0, means.flatten().float(), 0) * counts).sum()
        if request.smoothing and not _has_scores(outputs):
            smoothed, plain = (
                self._scores(outputs, labels, s, weights=weights) for s in (request.smoothing, 0)
            )
            total = total + smoothed.total - plain.total
        return total, outputs

    def scores(self, outputs: Any, labels: Tensor) -> Scores | None:
        """Each target's cross-entropy and likeliest id, if the logits line up with the labels."""
        if _has_scores(outputs):
            return Scores(outputs["loss"], outputs["target_losses"], outputs["guesses"])
        if self.shift is None or logits_at_targets(outputs, labels, self.shift) is None:
            return None
        return self._scores(outputs, labels, 0, guess=True)

    def _scores(
        self,
        outputs: Any,
        labels: Tensor,
        smoothing: float,
        guess: bool = False,
        weights: Tensor | None = None,
    ) -> Scores:
        logits = logits_at_targets(outputs, labels, self.shift or 0)
        if logits is None or (isinstance(outputs, ModelOutput) and "logits" not in str([*outputs])):
            raise ValueError(
                f"{self.name} returns neither a loss nor logits for each token. Use a masked-LM "
                "class, or return a loss from its forward."
            )
        scored = labels != IGNORE_INDEX
        weights = None if weights is None else weights[scored]
        return score_logits(logits, labels[scored], smoothing, guess=guess, weights=weights)

    def _features(self, inputs: Inputs) -> dict[str, Any]:
        kept = {name: inputs[name] for name in inputs if self._takes_labels or name != "labels"}
        return self._settings | kept


def target_weights(batch: Inputs) -> Tensor:
    """Like the labels: how much each position counts in the loss."""
    scored, weights = batch["labels"] != IGNORE_INDEX, batch.get(LOSS_WEIGHTS)
    if weights is not None and weights.shape != scored.shape:
        raise ValueError(f"{LOSS_WEIGHTS} must have one number for each label.")
    return scored if weights is None else weights * scored


def _has_scores(outputs: object) -> bool:
    return isinstance(outputs, Mapping) and "target_losses" in outputs


def _with_a_target(labels: Tensor, counts: Tensor) -> Tensor:
    """A mean over no target is NaN. This gives such a batch one, which then weighs nothing."""
    labels = labels.clone()
    labels[0, -1] = torch.where(counts.any(), labels[0, -1], 0)
    return labels
