"""What a stock Trainer reads off a fast model, where no one answer suits every Trainer.

Trainer asks the model which columns to keep, though it is the collator that reads them, and whether
the loss is the step's share, though it is `compute_loss` that must pass the count on.
"""

from __future__ import annotations

import inspect
from types import MappingProxyType

from .. import compat
from ..collators.guards import inspecting_trainer
from ..columns import COLLATOR_COLUMNS, STORED_COLUMNS


class SignatureWithColumns(inspect.Signature):
    """Trainer drops each column that `forward` does not name, so to it this names the collators'.

    Any other reader gets the model's own parameters.
    """

    @property
    def parameters(self) -> MappingProxyType[str, inspect.Parameter]:
        own = super().parameters
        trainer = inspecting_trainer()
        if trainer is None:
            return own
        # transformers' own collators fail on a column that they cannot pad, such as `word_ids`.
        collator = getattr(trainer, "data_collator", None)
        is_stock = type(collator).__module__.startswith("transformers.")
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in (STORED_COLUMNS if is_stock else COLLATOR_COLUMNS)
            if name not in own
        ]
        in_order = sorted([*own.values(), *added], key=lambda parameter: parameter.kind)
        return MappingProxyType({parameter.name: parameter for parameter in in_order})


def accepts_loss_kwargs(plain_model_does: bool) -> object:
    """True makes Trainer pass `num_items_in_batch`, and stop dividing by the accumulation steps."""
    if plain_model_does and compat.label_smoother_takes_count():
        return True
    return _TrueIfCountArrives(plain_model_does)


class _TrueIfCountArrives:
    """Where the count would not reach the model, True would multiply the loss by the steps."""

    def __init__(self, plain_model_does: bool) -> None:
        self._plain_model_does = plain_model_does

    def __bool__(self) -> bool:
        trainer = inspecting_trainer()
        if trainer is None:
            return True
        if trainer.compute_loss_func is not None:
            return self._plain_model_does
        if trainer.label_smoother is not None and not compat.label_smoother_takes_count():
            return False
        is_overridden = not trainer.compute_loss.__module__.startswith("transformers.")
        return self._plain_model_does or not is_overridden
