"""One call of a fast model: which path it takes, and the loss at the end of that path."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import private
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS, PACKED, warn_of_unmarked_packing
from .attention import offers_variable_length
from .cross_entropy import score_in_chunks, score_logits
from .evidence import (
    CHUNKS,
    LAST_LAYER,
    TARGETS_ONLY,
    Savings,
    Trials,
    adds_noise,
    is_transformers_own,
)
from .layout import Layout, sent
from .losses import OwnLoss, check_weighable, loss_like
from .outputs import TargetOutput, logits_at_targets, logits_in, loss_in
from .positions import padding_index
from .probing import Forward, Inputs, undisturbed
from .samples import PER_TOKEN
from .shortcuts import Route, Shortcuts, by_name
from .unpadding import FlatRow

logger = logging.getLogger("mlm_collator")

_LEAST_PADDING = 0.05  # below this share, one ordinary attention call beats several
_TINY = 1e-30
_COUNT = "num_items_in_batch"
# What counts even where transformers' models take it through **kwargs, in which they ignore any
# other tensor. Some ignore position_ids too, and a trial must show that these mix packed rows.
_HEEDED = ("input_ids", "position_ids", "shift_labels", "cu_seq_lens_q", "seq_idx")


@dataclass(frozen=True)
class Request:
    """A caller's wishes, in place of what `fast_model` would infer from the mode and the labels."""

    layout: Layout
    loss_only: bool = True  # the caller needs no logits, so every saving may be used
    smoothing: float = 0.0  # applies only where the result is a `TargetOutput`


class Paths:
    """What a fast model has learnt about itself. The model holds this, and so do its copies."""

    def __init__(self, model: Any) -> None:
        self.automatic = False  # whether a call with no `Request` may take shortcuts
        self.savings: dict[Hashable, Savings] = {}
        self._wrapped: Forward | None = vars(model).get("forward")  # such as Accelerate's autocast
        self._parameters = list(inspect.signature(model.forward).parameters)
        has_head = isinstance(model, PreTrainedModel) and model.base_model is not model
        self._shortcuts = Shortcuts(model.base_model) if has_head else None
        self._output_layer: nn.Module | None = None
        self._own_loss: OwnLoss | None = None

    def ordinary(self, model: nn.Module) -> Forward:
        return self._wrapped or MethodType(type(model).forward, model)

    def __call__(self, model: nn.Module, *args: Any, **kwargs: Any) -> object:
        request, marker = kwargs.pop("request", None), kwargs.pop(PACKED, None)
        weighs = LOSS_WEIGHTS not in self._parameters and (self.automatic or request is not None)
        weights = kwargs.pop(LOSS_WEIGHTS, None) if weighs else None
        inputs = by_name(self._parameters, args, kwargs)
        if weights is not None and inputs.get("labels") is not None:
            return self._weighted_call(model, inputs, marker, request, weights)
        trains = self.automatic and model.training and inputs.get("labels") is not None
        may_be_packed = inputs.get("position_ids") is not None and (
            self.automatic or marker is not None
        )
        if request is None and not (trains or may_be_packed):
            return self.ordinary(model)(*args, **kwargs)
        return self._call(model, inputs, marker, request, torch.compiler.is_compiling())

    def _weighted_call(
        self, model: Any, inputs: Inputs, marker: object, request: Request | None, weights: Tensor
    ) -> object:
        if weights.shape != inputs["labels"].shape:
            raise ValueError(f"{LOSS_WEIGHTS} must have one number for each label.")
        outputs = self._call(model, inputs, marker, request, torch.compiler.is_compiling(), weights)
        if isinstance(outputs, TargetOutput) or request is not None:  # whose caller sees to it
            return outputs
        return self._reweighed(model, inputs, outputs, weights)

    @torch.compiler.disable
    def _reweighed(self, model: Any, inputs: Inputs, outputs: Any, weights: Tensor) -> object:
        """The ordinary outputs, with the weighted mean in place of the loss."""
        device = next(model.parameters()).device
        if self._own_loss is None:
            like = _moved({name: inputs[name] for name in inputs if name != _COUNT}, device)
            with undisturbed(model, device):
                self._own_loss = loss_like(self.ordinary(model), like)
        check_weighable(self._own_loss, type(model).__name__)
        labels, shift, own = (
            inputs["labels"].to(device).clone(),
            self._own_loss.shift,
            loss_in(outputs),
        )
        labels[:, : shift or 0] = IGNORE_INDEX
        logits, scored = logits_at_targets(outputs, labels, shift or 0), labels != IGNORE_INDEX
        if own is None or logits is None or not scored.any():
            return outputs
        weights = weights.to(device)[scored]
        scores = score_logits(logits, labels[scored], 0, guess=False, weights=weights)
        # A model that divides by `num_items_in_batch` keeps its share of the step.
        share = own.detach() / scores.losses.mean() if inputs.get(_COUNT) is not None else 1
        loss = share * scores.total / weights.sum().clamp(min=_TINY)
        if isinstance(outputs, Mapping):
            return type(outputs)(**{**outputs, "loss": loss})
        return (loss, *outputs[1:])

    @torch.compiler.disable(recursive=False)  # a compiler starts its graphs within the model
    def _call(
        self,
        model: Any,
        inputs: Inputs,
        marker: object,
        request: Request | None,
        compiling: bool,
        weights: Tensor | None = None,
    ) -> object:
        forward = self.ordinary(model)
        inputs, route, finish = self._prepare(model, inputs, marker, request, compiling)
        if route is None or self._shortcuts is None:
            return forward(**inputs)
        outputs = self._shortcuts.run(forward, inputs, route)
        return outputs if finish is None else finish(outputs, route, weights)

    @torch.compiler.disable
    def _prepare(
        self, model: Any, inputs: Inputs, marker: object, request: Request | None, compiling: bool
    ) -> tuple[Inputs, Route | None, _Ending | None]:
        ids = inputs.get("input_ids")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
            if marker is not None and torch.as_tensor(marker).any():
                raise ValueError("Packed rows need input_ids of shape (batch, length).")
            return inputs, None, None
        request = request or self._inferred(model, {**inputs, PACKED: marker})
        layout, like = request.layout, self._trial_inputs(model, inputs)
        if not (request.loss_only or layout.packed):
            return inputs, None, None
        if ids.device.type == "cpu":  # a batch may stay on the host, where its layout costs no wait
            inputs, like = (
                _moved(each, next(model.parameters()).device) for each in (inputs, like)
            )
        device, savings = inputs["input_ids"].device, self._savings_for(model, like)
        all_tried = all(name in like for name in self._heeded(model, inputs))
        targets = layout.targets if all_tried and request.loss_only else None

        row = None
        flat = layout.packed or (all_tried and _pays_to_unpad(layout, savings))
        if savings.unpadding is not None and flat and layout.real.any():
            row = FlatRow(layout, savings.unpadding, device, bucketed=compiling)
        elif layout.packed and savings.dense is not None:
            inputs = savings.dense.convert(model, inputs, layout)
        elif savings.unpadding is not None and self._mask_is_needless(model, layout, like):
            inputs = {**inputs, "attention_mask": None}
        if targets is None or TARGETS_ONLY not in savings:
            return inputs, None if row is None else Route(row), None

        route = Route.to_targets(layout, row, savings.shift, device, bucketed=compiling)
        route.stops_early, route.narrows = CHUNKS in savings, LAST_LAYER in savings
        places = sent(layout.scored(savings.shift), device)
        count = inputs.get(_COUNT) if savings.takes_count else None
        ending = _Ending(
            model, places, inputs["labels"].flatten()[places], count, request.smoothing
        )
        return {name: inputs[name] for name in inputs if name != "labels"}, route, ending

    def _inferred(self, model: nn.Module, inputs: Inputs) -> Request:
        layout = Layout.of(inputs)
        if layout.packed and inputs[PACKED] is None and padding_index(model) is not None:
            warn_of_unmarked_packing()  # even with no restart, its positions will move
        trains = self.automatic and model.training and inputs.get("labels") is not None
        return Request(layout, loss_only=trains)

    def _mask_is_needless(self, model: nn.Module, layout: Layout, like: Inputs) -> bool:
        """Then it had better go, as transformers would wait for the device to find it all ones."""
        full = layout.sequences is not None and bool(layout.real.all())
        return full and "position_ids" not in like and self._is_stock(model)

    def _is_stock(self, model: nn.Module) -> bool:
        return is_transformers_own(self.ordinary(model))

    def _heeded(self, model: nn.Module, inputs: Inputs) -> dict[str, Any]:
        """The inputs that can change the result, which a dataset's spare columns cannot."""
        stock = self._is_stock(model)
        return {
            name: value
            for name, value in inputs.items()
            if value is not None
            and name != _COUNT
            and (not stock or name in (*self._parameters, *_HEEDED) or isinstance(value, bool))
        }

    def _trial_inputs(self, model: nn.Module, inputs: Inputs) -> dict[str, Any]:
        """Those of a kind that a sample can have: flags, and a value for each token or row."""
        rows = inputs["input_ids"].shape[:1]
        return {
            name: value
            for name, value in self._heeded(model, inputs).items()
            if name in PER_TOKEN
            or isinstance(value, bool)
            or (getattr(value, "shape", None) == rows and name not in _HEEDED)
        }

    def _savings_for(self, model: Any, like: Inputs) -> Savings:
        """From the trials for these circumstances, which are run if they are new."""
        layer = model.get_output_embeddings() if self._shortcuts is not None else None
        if layer is not self._output_layer:  # a resized or adapted one
            self._output_layer, self.savings = layer, {}
            if self._shortcuts is not None and type(layer) is nn.Linear:
                self._shortcuts.watch(layer)
        device = like["input_ids"].device
        circumstances = (
            frozenset(
                (name, getattr(value, "ndim", repr(value is True))) for name, value in like.items()
            ),
            device.type,
            next(model.parameters()).dtype,
            _attention_precision(device),
            getattr(getattr(model, "config", None), private.ATTENTION_NAME, None),
            adds_noise(model),
        )
        if circumstances not in self.savings:
            savings = Trials(model, self.ordinary(model), self._shortcuts, like).run()
            if str(savings) not in map(str, self.savings.values()):
                notable = self.automatic and savings.lacks_a_large_one
                level = logging.WARNING if notable else logging.INFO
                logger.log(level, "fast_model(%s): %s.", type(model).__name__, savings)
            self.savings[circumstances] = savings
        return self.savings[circumstances]


def _attention_precision(device: torch.device) -> torch.dtype | None:
    """Autocast's type, where a kernel's trial depends on it."""
    casts = offers_variable_length(device) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if casts else None


def _moved(inputs: Inputs, device: torch.device) -> dict[str, Any]:
    return {
        name: value.to(device, non_blocking=True) if isinstance(value, Tensor) else value
        for name, value in inputs.items()
    }


def _pays_to_unpad(layout: Layout, savings: Savings) -> bool:
    if layout.sequences is None or not 0 < layout.real.mean() <= 1 - _LEAST_PADDING:
        return False
    if not (savings.left_padding or layout.real[:, 0].all()):
        return False
    # Labels that are padded with the pad id make targets of the padding, which then needs outputs.
    shift = savings.shift
    return layout.targets is None or bool(layout.real.take(layout.scored(shift) - shift).all())


@dataclass(frozen=True)
class _Ending:
    """Turns what the head returned for the targets into the loss."""

    model: Any
    places: Tensor  # (targets,) flat
    labels: Tensor
    count: Tensor | int | None  # what to divide by, if not their number
    smoothing: float

    @torch.compiler.disable
    def __call__(
        self, outputs: Mapping[str, Any], route: Route, weights: Tensor | None
    ) -> TargetOutput:
        labels, guess = self.labels, not self.model.training
        if weights is not None:
            weights = weights.to(labels.device, non_blocking=True).flatten()[self.places]
        logits: Any = logits_in(outputs)
        if route.hidden is None:
            scores = score_logits(
                logits[0, : len(labels)], labels, self.smoothing, guess=guess, weights=weights
            )
        else:
            hidden = route.hidden[0, : len(labels)].to(route.dtype)
            weight, bias = self.model.get_output_embeddings().weight, logits.flatten()
            scores = score_in_chunks(
                hidden, weight, bias, labels, self.smoothing, guess=guess, weights=weights
            )
        count = max(len(labels), 1) if self.count is None else self.count
        if weights is not None:  # the weighted mean, at the same share of the step
            count = count / max(len(labels), 1) * weights.sum().clamp(min=_TINY)
        return TargetOutput(scores.total / count, None, scores.losses, scores.guesses)
