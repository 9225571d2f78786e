"""The collator of masked diffusion."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..collators.base import Collator
from ..collators.options import BatchFields, with_documented_options
from ..collators.plan import Plan, sequences_of
from ..collators.randomness import Step
from ..collators.stock import Lineage
from ..columns import LOSS_WEIGHTS, MASK_WEIGHTS, Batch
from ..masking import Masked
from ..ragged import Array
from .diffusion_noise import diffuse


class DiffusionPlan(Plan):
    def decide(self, batch: Batch, step: Step) -> Masked:
        if MASK_WEIGHTS in batch:
            raise ValueError(f"With {MASK_WEIGHTS} the loss would be no bound. Remove the column.")
        assert self.replacements is not None
        sequences, eligible = sequences_of(batch), self.eligible(batch).ravel()
        numbers = self.numbers(batch, sequences, eligible, step)
        mask_id = self.replacements.mask_id
        return diffuse(sequences, eligible, mask_id, salt=step.salt, numbers=numbers)

    def eligible(self, batch: Batch) -> Array:
        """A closing token too, where its label is its own id, so that a model learns to stop."""
        allowed = super().eligible(batch)
        if "labels" not in batch:
            return allowed
        ids, real = batch["input_ids"], batch["attention_mask"] != 0
        tokens = sequences_of(batch).subset(np.flatnonzero(real))
        closes = self._may_close.take(ids) & (batch["labels"] == ids) & real
        openings = tokens.values[tokens.starts[tokens.sizes > 0]]
        closes.flat[openings] = False  # some tokenizers open a text with the same token
        return allowed | closes

    @cached_property
    def _may_close(self) -> Array:
        return self.vocabulary.is_closing & ~self.vocabulary.table(self.options.no_mask_tokens)

    def expected_rate(self, sizes: Array) -> float:
        mean_targets = (sizes[sizes > 0] + 1) / 2
        return float(mean_targets.sum() / max(sizes.sum(), 1))


@with_documented_options
@dataclass(eq=False, repr=False)
class DiffusionCollator(BatchFields, Collator):
    """Masks each sequence to a random level, and adds the `loss_weights` of masked diffusion.

    A sequence with n eligible tokens gets k targets, with k uniform on 1..n, and each weighs n/k.
    The weighted mean loss estimates the diffusion bound on the negative log-likelihood per token,
    without bias. `fast_model` and `MLMTrainer` compute it, and a plain model's loss is refused.
    Each packed sequence gets its own level. A closing token is eligible where the example's
    `labels` give it its own id. It has the methods of `MLMCollator`, but for the stock collator's
    `torch_mask_tokens`.

    >>> collator = DiffusionCollator.from_ids(vocab_size=50, pad_token_id=0, mask_token_id=1)
    >>> batch = collator([[11, 12, 13, 14], [15]])
    >>> batch["loss_weights"].sum(1).round().tolist()
    [4.0, 1.0]
    """

    _: KW_ONLY
    _lineage: Lineage = Lineage()

    plan_type = DiffusionPlan

    def _masked_columns(self, batch: dict[str, Any], plan: Plan, kind: str) -> dict[str, Any]:
        masked, ids = self._decisions(batch, plan), batch["input_ids"]
        batch["labels"] = masked.overwrite(ids, plan.label_pad)
        batch[LOSS_WEIGHTS] = np.zeros(ids.shape, np.float32)
        batch[LOSS_WEIGHTS].reshape(-1)[masked.targets] = masked.loss_weights
        return batch
