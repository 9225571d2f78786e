"""What a call of a fast model is for. Our own callers say so, and a user's call is read."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..calling import Inputs
from ..collators.guards import PackedInput, PaddedLabels, WeightedLabels, label_pad_of, unguarded
from ..collators.marked_tensor import MarkedTensor
from ..columns import LOSS_WEIGHTS, PACKED, warn_of_unmarked_packing
from .batch_layout import BatchLayout, batch_to, padding_index
from .checks.findings import Findings
from .loss.batch_loss import BatchLoss, scored_labels
from .loss.detection import COUNT, OwnLoss
from .route import Wanted


@dataclass(frozen=True)
class Request:
    layout: BatchLayout | None = None  # None takes the model's ordinary pass
    wanted: Wanted = Wanted.ALL
    loss: BatchLoss | None = None  # to compute, should the head run at the targets only
    findings: Findings | None = None  # if the caller has just looked at the model
    log_level: int = logging.WARNING  # at which to say that a large speed-up is off


ORDINARY = Request()


class UsersCall(NamedTuple):
    request: Request
    inputs: dict[str, Any]  # as the model is to get them
    loss: BatchLoss | None  # to put in place of the model's own


def read_users_call(
    model: nn.Module, given: Inputs, findings: Findings, *, automatic: bool, keep_logits: bool
) -> UsersCall:
    """Without `automatic`, the model is fast only for our callers, and this keeps rows apart."""
    inputs = unguarded(given)
    layout = _layout(model, given, inputs)
    labels = given.get("labels")
    has_labels = automatic and isinstance(labels, Tensor)
    trains = has_labels and model.training
    if layout is not None and (trains or layout.packed) and inputs["input_ids"].is_cpu:
        inputs = batch_to(inputs, findings.device)  # now that the layout is read
    shares_rows = layout is not None and layout.shares_rows
    if not (shares_rows or findings.signature.takes("position_ids")):
        inputs.pop("position_ids", None)  # which only our signature made Trainer keep

    lacks_its_weights = WeightedLabels.is_on(labels) and inputs.get(LOSS_WEIGHTS) is None
    loss = None
    if has_labels and not lacks_its_weights:
        loss = _batch_loss(inputs, findings.own_loss(inputs, label_pad_of(labels)), trains=trains)
    if loss is not None:
        inputs = loss.inputs()
    else:
        inputs = findings.signature.accepted(inputs)
        if "labels" in inputs and _needs_guard(labels, findings):
            inputs["labels"] = given["labels"].to(inputs["labels"].device)

    may_drop_logits = trains and not (keep_logits or lacks_its_weights)
    wanted = Wanted.LOSS_OR_ALL if may_drop_logits else Wanted.ALL
    return UsersCall(Request(layout, wanted, loss), inputs, loss)


def _batch_loss(inputs: Inputs, own: OwnLoss, *, trains: bool) -> BatchLoss | None:
    """None where the model's own loss stands."""
    needs_correction = inputs.get(LOSS_WEIGHTS) is not None or inputs.get(COUNT) is not None
    if own.exists and (needs_correction or (trains and own.plain)):
        return BatchLoss(own, {**inputs, "labels": scored_labels(inputs, own)})
    return None


def _needs_guard(labels: object, findings: Findings) -> bool:
    """An unweighted loss must still fail, and a loss of the user's may look for the pad id."""
    if WeightedLabels.is_on(labels):
        return not findings.signature.takes_weights
    return PaddedLabels.is_on(labels) and findings.user_code.sees_logits


def _layout(model: nn.Module, given: Inputs, inputs: Inputs) -> BatchLayout | None:
    """None where the inputs have no rows of ids. Packed rows that it would miss are refused."""
    ids = inputs.get("input_ids")
    has_rows = isinstance(ids, Tensor) and ids.ndim == 2 and ids.numel() > 0
    layout = BatchLayout.of(inputs) if has_rows else None
    if layout is not None and layout.packed:
        is_marked = inputs.get(PACKED) is not None or MarkedTensor.is_on(given["position_ids"])
        if not (is_marked or layout.shares_rows):  # the caller's own positions, which count from 0
            return replace(layout, packed=False)
        if inputs.get(PACKED) is None and padding_index(model) is not None:
            warn_of_unmarked_packing()  # even with no restart, its positions will move
        return layout

    has_packed_mask = PackedInput.is_on(given.get("attention_mask"))
    if has_packed_mask or (layout is None and _are_packed_without_ids(inputs)):
        raise ValueError(
            "These rows are packed, so fast_model needs their position_ids, and their input_ids "
            "and attention_mask of shape (batch, length). Pass those, or a mask of your own that "
            "keeps the sequences apart."
        )
    return layout


def _are_packed_without_ids(inputs: Inputs) -> bool:
    """For a call with `inputs_embeds`, or with ids of another shape."""
    positions, mask, marker = (inputs.get(n) for n in ("position_ids", "attention_mask", PACKED))
    if not isinstance(positions, Tensor):
        return marker is not None and bool(torch.as_tensor(marker).any())
    if mask is not None and getattr(mask, "shape", None) != positions.shape:
        return False  # the caller's own mask
    rows = positions.reshape(-1, positions.shape[-1])
    columns = {"input_ids": rows, "position_ids": rows}
    if mask is not None:
        columns["attention_mask"] = mask.reshape(rows.shape)
    if marker is not None:
        columns[PACKED] = torch.as_tensor(marker).any()
    return BatchLayout.of(columns).shares_rows
