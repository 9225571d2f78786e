"""A step that is not finite is skipped, and a run that stays so is stopped."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...fast.dry_run import logits_for

# Steps. Under fp16 the loss scale halves at each overflow, from 2**16, which takes fewer than this.
PATIENCE = 25


def is_finite(tensors: Iterable[Tensor | None]) -> bool:
    """Of a sharded tensor, this rank's part."""
    own = [t.to_local() if hasattr(t, "to_local") else t for t in tensors if t is not None]
    return bool(nn.utils.get_total_norm([t.detach() for t in own]).isfinite())


@torch.no_grad()
def is_sound(model: nn.Module, ids: Tensor) -> bool:
    """Whether the weights are finite, and so is what they compute for `ids`."""
    finite_weights, was_training = is_finite(model.parameters()), model.training
    finite_logits = bool(logits_for(model.eval(), ids).isfinite().all())
    model.train(was_training)
    return finite_weights and finite_logits


@dataclass
class Streak:
    """The steps in a row whose loss or gradient was not finite."""

    scaled: bool  # fp16's scaler finds its scale by overflowing
    length: int = 0
    first: int = 0

    def note(self, step: int, *, finite: bool) -> None:
        self.length = 0 if finite else self.length + 1
        if self.length == 1:
            self.first = step
            if not self.scaled:
                warnings.warn(f"Skipping step {step}, which is not finite.", stacklevel=2)

    @property
    def is_suspect(self) -> bool:
        """Whether a save should wait, so that it does not displace a good checkpoint."""
        return self.length > 1 and not self.scaled

    @property
    def is_hopeless(self) -> bool:
        return self.length >= PATIENCE
