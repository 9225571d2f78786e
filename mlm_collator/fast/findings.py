"""What checks on a model have shown. It holds until the model's structure changes."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..columns import LOSS_WEIGHTS, PACKED
from . import changes
from .attention import has_varlen_attention
from .batch_layout import BatchLayout, batch_to
from .dry_run import Forward, Inputs, dry_run
from .hooks import SavingHooks
from .loss_detection import COUNT, OwnLoss, detect_loss
from .packed_mask import DenseMask
from .verify import Savings, Verifier
from .verify_inputs import PER_TOKEN

logger = logging.getLogger("mlm_collator")

# What counts even where transformers' models take it through **kwargs, in which they ignore any
# other tensor. Some ignore position_ids too, and a check must show that these mix packed rows.
_HEEDED = ("input_ids", "position_ids", "shift_labels", "ignore_index", "cu_seq_lens_q", "seq_idx")


@dataclass
class _Results:
    structure: list[object]
    user_functions: changes.UserCode
    signature: OwnLoss
    logged: set[str]
    own_losses: dict[Hashable, OwnLoss] = field(default_factory=dict)
    savings: dict[Hashable, Savings] = field(default_factory=dict)
    dense_masks: dict[Hashable, DenseMask] = field(default_factory=dict)


# Not on the model, so that a copy is checked anew, and `score` leaves nothing behind.
_RESULTS: WeakKeyDictionary[nn.Module, _Results] = WeakKeyDictionary()


class Findings:
    """The model as it is at this call. Each check runs when its result is first asked for.

    `forward` is the model's own. The checks call `run` if it is given: from outside the model's
    forward pass, they must go through whatever gathers its sharded weights.
    """

    def __init__(self, model: Any, forward: Forward, run: Forward | None = None) -> None:
        self._model, self._forward, self._run = model, forward, run or forward
        modules = changes.modules_of(model)
        structure, known = changes.structure(modules, forward), _RESULTS.get(model)
        if known is None or known.structure != structure:
            known = _RESULTS[model] = _Results(
                structure,
                changes.user_functions(model, forward),
                OwnLoss.of_signature(model, forward),
                set() if known is None else known.logged,
            )
        self._known, self.structure, self.signature = known, known.structure, known.signature
        self.user_code = known.user_functions | changes.user_hooks(modules)

    @property
    def device(self) -> torch.device:
        return next(self._model.parameters()).device

    def own_loss(self, batch: Inputs) -> OwnLoss:
        """A column beside the usual ones, such as a second head's labels, may change the loss."""
        key = frozenset(batch.keys() - {*PER_TOKEN, PACKED, LOSS_WEIGHTS, COUNT})
        key |= {"input_ids"} & batch.keys()
        if key not in self._known.own_losses:
            with dry_run(self._model, self.device):
                own = detect_loss(self.signature, self._run, batch, self.device)
            self._known.own_losses[key] = own
        return self._known.own_losses[key]

    def savings(self, hooks: SavingHooks | None, inputs: Inputs, level: int) -> Savings:
        """`level` is that at which to log the lack of a large saving."""
        like = self._sample_inputs(inputs)
        key = self._circumstances(like)
        if key not in self._known.savings:
            savings = Verifier(self._model, self._forward, hooks, batch_to(like, self.device)).run()
            self.log_once(level if savings.lacks_a_large_one else logging.INFO, str(savings))
            self._known.savings[key] = savings
        return self._known.savings[key]

    def with_dense_mask(self, inputs: Inputs, layout: BatchLayout) -> dict[str, Any]:
        """Inputs with which the ordinary forward pass keeps packed sequences apart."""
        inputs = {name: values for name, values in inputs.items() if name != PACKED}
        if inputs.get("position_ids") is None:
            return inputs
        like = self._sample_inputs(inputs)
        key = self._circumstances(like)
        if key not in self._known.dense_masks:  # on every rank, whether or not its rows are packed
            with dry_run(self._model, self.device):
                dense = DenseMask.tried_on(self._model, self._run, batch_to(like, self.device))
            self._known.dense_masks[key] = dense
        dense = self._known.dense_masks[key]
        return dense.convert(self._model, inputs, layout) if layout.packed else inputs

    def cover(self, inputs: Inputs) -> bool:
        """Whether the checks' samples have every input that can change the result."""
        return self._heeded(inputs).keys() <= self._sample_inputs(inputs).keys()

    def log_once(self, level: int, text: str) -> None:
        if text not in self._known.logged:
            self._known.logged.add(text)
            logger.log(level, "fast_model(%s): %s.", type(self._model).__name__, text)

    def _heeded(self, inputs: Inputs) -> dict[str, Any]:
        """The inputs that can change the result, which a dataset's spare columns cannot."""
        named = (*self.signature.parameters, *_HEEDED)
        return {
            name: value
            for name, value in inputs.items()
            if value is not None
            and name != COUNT
            and (self.user_code.forward or name in named or isinstance(value, bool))
        }

    def _sample_inputs(self, inputs: Inputs) -> dict[str, Any]:
        """Those of a kind that a sample can have: flags, and a value for each token or row."""
        rows = inputs["input_ids"].shape[:1]
        return {
            name: value
            for name, value in self._heeded(inputs).items()
            if name in PER_TOKEN
            or isinstance(value, bool)
            or (getattr(value, "shape", None) == rows and name not in _HEEDED)
        }

    def _circumstances(self, like: Inputs) -> Hashable:
        weight = next(self._model.parameters())
        kind = weight.device.type
        casts = has_varlen_attention(weight.device) and torch.is_autocast_enabled(kind)
        return (
            frozenset((name, getattr(v, "ndim", repr(v is True))) for name, v in like.items()),
            kind,
            weight.dtype,
            torch.get_autocast_dtype(kind) if casts else None,  # a GPU kernel's check depends on it
        )
