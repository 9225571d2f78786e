"""Tells the masked tokens' part of a loss from what a second head adds, such as BERT's for pairs.

The first is a mean over targets, and the second a mean over rows. A step that is made of several
batches must weigh each by its own count.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..fast.checks.dry_run import DRY_RUNS
from ..fast.loss.batch_loss import as_token_loss
from ..fast.loss.detection import CLASS_LOSSES, LOSSES
from ..fast.runner import target_scores
from .batch import PreparedBatch


class TokenLossWatcher(TorchFunctionMode):
    """Within this, it notes the cross-entropy over the vocabulary, whoever computes it."""

    def __init__(self, batch: PreparedBatch) -> None:
        super().__init__()
        self._own, self._count, self._labels = batch.own_loss, batch.count, batch.inputs["labels"]
        self._token_mean: Tensor | None = None
        self._saw_another_loss = self._own.has_second_head

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not (func is as_token_loss or func in LOSSES) or DRY_RUNS:
            return result
        # It keeps a copy, as the model may go on to add to the result in place.
        if func is as_token_loss:
            self._token_mean = result.clone()
        elif func in CLASS_LOSSES and args[0].ndim > 1 and args[0].shape[1] == self._own.classes:
            is_mean = kwargs["reduction"] == "mean"
            self._token_mean = result.clone() if is_mean else result.sum() / self._count
        else:
            self._saw_another_loss = True
        return result

    def token_part(self, outputs: Any) -> Tensor | None:
        """None if the loss has no second head, or no cross-entropy of the tokens."""
        if self._token_mean is None and self._saw_another_loss:  # a compiler may have hidden it
            scores = target_scores(outputs, self._labels, self._own.shift)
            self._token_mean = None if scores is None else scores.total / self._count
        if self._token_mean is None or not self._saw_another_loss:
            return None
        return self._own.token_factor * self._token_mean.float()
