"""What checks on a model have shown. It holds until the model's structure changes."""

from __future__ import annotations

import copy
import logging
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ...calling import Forward, Inputs
from ...collators.guards import label_pad_of, repadded
from ...columns import IGNORE_INDEX, LOSS_WEIGHTS, PACKED
from ..attention.packed_mask import DenseMask
from ..batch_layout import BatchLayout, batch_to
from ..hooks import SavingHooks
from ..loss.detection import COUNT, OwnLoss, detect_loss
from . import changes
from .dry_run import dry_run, without_dormant_weights
from .samples import PER_TOKEN
from .verify import Savings, Verifier

logger = logging.getLogger("mlm_collator")
USER_CODE = "speed-ups that your hooks or code could notice are off"

# transformers' models ignore a tensor that reaches them through **kwargs, except perhaps these.
# A model that ignores position_ids mixes packed rows, so the checks must pass them to it.
_HEEDED = ("input_ids", "position_ids", "shift_labels", "ignore_index", "cu_seq_lens_q", "seq_idx")


@dataclass
class _Results:
    structure: changes.Structure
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
        structure = changes.Structure.of(modules, forward)
        results = _RESULTS.get(model)
        if results is None or results.structure != structure:
            results = _RESULTS[model] = _Results(
                structure,
                changes.user_functions(model, forward),
                OwnLoss.of_signature(model, forward),
                set() if results is None else results.logged,
            )
        self._results = results
        self.structure = results.structure
        self.signature = results.signature
        self.user_code = results.user_functions | changes.user_hooks(modules)

    def within_forward(self) -> Findings:
        """For use within the model's forward pass, where the checks call its `forward` directly."""
        twin = copy.copy(self)
        twin._run = self._forward
        return twin

    @property
    def device(self) -> torch.device:
        return next(self._model.parameters()).device

    def own_loss(self, batch: Inputs, label_pad: int, *, may_get_count: bool = False) -> OwnLoss:
        """A column beside the usual ones, such as a second head's labels, may change the loss."""
        unusual = frozenset(batch.keys() - {*PER_TOKEN, PACKED, LOSS_WEIGHTS, COUNT})
        is_users = self.user_code.sees_logits  # so it may ignore the pad id, or divide by a count
        label_pad, gets_count = label_pad if is_users else IGNORE_INDEX, is_users and may_get_count
        key = unusual, "input_ids" in batch, label_pad, gets_count
        if key not in self._results.own_losses:
            signature = replace(self.signature, label_pad=label_pad, gets_count=gets_count)
            with dry_run(self._model, self.device):
                own = detect_loss(signature, self._run, batch, self.device)
            self._results.own_losses[key] = own
        return self._results.own_losses[key]

    def savings(self, hooks: SavingHooks | None, inputs: Inputs, level: int) -> Savings:
        """`level` is that at which to log the lack of a large saving."""
        like = self._sample_inputs(inputs)
        key = self._circumstances(like)
        if key not in self._results.savings:
            forward = _padding_labels_like(like, self._forward)
            savings = Verifier(self._model, forward, hooks, batch_to(like, self.device)).run()
            self.log_once(level if savings.lacks_a_large_one else logging.INFO, str(savings))
            self._results.savings[key] = savings
        return self._results.savings[key]

    def with_dense_mask(self, inputs: Inputs, layout: BatchLayout) -> dict[str, Any]:
        """Inputs with which the ordinary forward pass keeps packed sequences apart."""
        inputs = {name: values for name, values in inputs.items() if name != PACKED}
        if inputs.get("position_ids") is None:
            return inputs
        like = self._sample_inputs(inputs)
        key = self._circumstances(like)
        # Every rank checks, whether or not its own rows are packed.
        if key not in self._results.dense_masks:
            with dry_run(self._model, self.device), without_dormant_weights(self._model):
                forward = _padding_labels_like(like, self._run)
                dense = DenseMask.tried_on(self._model, forward, batch_to(like, self.device))
            self._results.dense_masks[key] = dense
        dense = self._results.dense_masks[key]
        return dense.convert(self._model, inputs, layout) if layout.packed else inputs

    def uncovered(self, inputs: Inputs) -> list[str]:
        """The inputs that can change the result, and that the checks' samples lack."""
        return sorted(self._heeded(inputs).keys() - self._sample_inputs(inputs).keys())

    def log_once(self, level: int, text: str) -> None:
        if text not in self._results.logged:
            self._results.logged.add(text)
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
        """What a check depends on, beside the model: the kinds of input, the device, the dtype."""
        weight = next(self._model.parameters())
        kind = weight.device.type
        casts = kind != "cpu" and torch.is_autocast_enabled(kind)
        return (
            frozenset((name, value.ndim) for name, value in like.items() if hasattr(value, "ndim")),
            frozenset((name, value) for name, value in like.items() if isinstance(value, bool)),
            label_pad_of(like.get("labels")),
            kind,
            weight.dtype,
            torch.get_autocast_dtype(kind) if casts else None,  # a GPU kernel's check depends on it
        )


def _padding_labels_like(like: Inputs, forward: Forward) -> Forward:
    """A sample's labels hold -100, where a loss of the user's may expect the pad id."""
    if (pad := label_pad_of(like.get("labels"))) == IGNORE_INDEX:
        return forward

    @wraps(forward)
    def with_pad_id(**inputs: Any) -> object:
        if "labels" in inputs:
            inputs["labels"] = repadded(inputs["labels"], pad)
        return forward(**inputs)

    return with_pad_id
