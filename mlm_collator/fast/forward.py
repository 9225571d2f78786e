"""The forward pass of a fast model. A call takes one of these routes:

    ordinary       No labels or evaluation mode, and nothing to correct: the model's own `forward`.
    targets only   Only the loss is wanted. The encoder gets one flat row of real tokens, the head
                   gets the targets, and the loss is computed here. `logits` is None. `unmask`
                   takes this route too, and gets the head's logits in place of a loss.
    flat row       The outputs are wanted, and nobody reads them at the padding, or the rows are
                   packed. The encoder gets the flat row, and its outputs are padded again.
    dense mask     The rows are packed, and the encoder cannot take a flat row: the model's own
                   `forward`, with a mask that keeps the sequences apart.

A saving is taken only if `Findings` has verified it on the model as it is now, and no code of the
user's could notice it. On every route `BatchLoss` applies weights and divides for the step.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import compat
from ..columns import GUIDE_COLUMNS, LOSS_WEIGHTS, PACKED, warn_of_unmarked_packing
from ..guards import PackedInput, PaddedLabels, WeightedLabels, label_pad_of, unguarded
from .batch_layout import BatchLayout, batch_to, from_host, padding_index
from .cross_entropy import Scores, chunk_rows, score_in_chunks, score_logits
from .dry_run import Forward, Inputs
from .findings import Findings
from .hooks import Route, SavingHooks, by_name
from .loss import BatchLoss, scored_labels
from .loss_detection import COUNT, LABEL_PAD
from .outputs import TargetOutput, logits_in, with_loss
from .packed_mask import block_diagonal
from .replica import replica_forward
from .subclass import own_forward
from .unpadding import UnpaddedRow, Unpadding
from .verify import CHUNKS, LAST_LAYER, TARGETS_ONLY, Savings

# On an accelerator, unpadding adds up to 12 launches to a layer, or about 0.1 ms, and each position
# that it skips saves 72 * width**2 FLOPs. So at 25 TFLOP/s it pays from this much padding times
# width**2: 57 positions in BERT-base, and 2,048 in a model of width 128.
_LEAST_WORK = 2**25
GRAPH_FOR_EACH_SHAPE = ("mps",)  # these devices compile and keep one, as `torch.compile` does


@dataclass(frozen=True)
class Request:
    """What a call is for."""

    layout: BatchLayout | None = None  # None takes the ordinary route
    loss: BatchLoss | None = None  # given if it may stand in for the logits
    loss_only: bool = False  # the caller reads no other output
    target_logits: bool = False  # or rather, none but the logits at the targets


ORDINARY = Request()


class FastForward:
    """The model holds this, and so do its copies."""

    def __init__(self, model: Any, replacement: Forward | None) -> None:
        """`replacement` is a `forward` that was set on the model itself, as by a device map."""
        self.automatic = False  # whether the user's own calls are fast, or only `serving` ones
        self.keep_logits = False
        self._request: Request | None = None
        self._replacement = replacement
        self._parameters = list(inspect.signature(self.ordinary(model)).parameters)
        has_head = isinstance(model, PreTrainedModel) and model.base_model is not model
        self.hooks = SavingHooks() if has_head else None

    def ordinary(self, model: nn.Module) -> Forward:
        # Pickle stores a bound method by its name, so a replacement may come back as our own.
        is_ours = getattr(self._replacement, "__func__", None) is type(model).forward
        return own_forward(model) if self._replacement is None or is_ours else self._replacement

    @contextmanager
    def serving(self, request: Request) -> Iterator[None]:
        """For a caller that reaches the model through DDP, FSDP or a compiler."""
        self._request = request
        try:
            yield
        finally:
            self._request = None

    def __call__(self, model: nn.Module, *args: Any, **kwargs: Any) -> object:
        if compat.is_replica(model):
            return replica_forward(model, *args, **kwargs)
        inputs = by_name(self._parameters, args, kwargs)
        if self._request is None and not self._has_work(model, inputs):
            return self.ordinary(model)(*args, **self._without_columns(kwargs))
        return self._call(model, inputs, torch.compiler.is_compiling())

    def _has_work(self, model: nn.Module, inputs: Inputs) -> bool:
        if compat.is_exporting():  # a route depends on the values of a batch, and a graph cannot
            return False
        if inputs.get("position_ids") is not None and (self.automatic or PACKED in inputs):
            return True  # the rows may be packed
        if not self.automatic:
            return False
        labelled = inputs.get("labels") is not None
        if inputs.get(COUNT) is not None or (labelled and inputs.get(LOSS_WEIGHTS) is not None):
            return True
        saves = self.keep_logits or (labelled and model.training)
        return saves and not compat.in_func_transform()

    def _without_columns(self, inputs: Inputs) -> dict[str, Any]:
        """Less those that Trainer passes only because `fast_model`'s signature names them."""
        extra = [name for name in (PACKED, *GUIDE_COLUMNS) if name not in self._parameters]
        return {name: inputs[name] for name in inputs if name not in extra}

    @torch.compiler.disable(recursive=False)  # a compiler starts its graphs within the model
    def _call(self, model: Any, inputs: Inputs, compiling: bool) -> object:
        call = _Call(self, model, inputs, compiling)
        forward = self.ordinary(model)
        if call.route is None or self.hooks is None:
            return call.finish(forward(**call.inputs))
        outputs = self.hooks.run(forward, call.inputs, call.route)
        if call.route.kept is None:
            return call.finish(outputs)
        if call.request.target_logits:
            return {"logits": cast(Tensor, logits_in(outputs))[0]}
        return call.finish_at_targets(call.scorer(outputs)())  # a compiler sees the scorer


class _Call:
    """Chooses one call's route, and turns what the model returns on it into the outputs."""

    @torch.compiler.disable
    def __init__(self, fast: FastForward, model: Any, inputs: Inputs, compiling: bool) -> None:
        self._fast, self._model, self._compiling = fast, model, compiling
        self.inputs, self.route = dict(inputs), None
        self._loss: BatchLoss | None = None  # unless the caller computes it, or the model's stands
        self._places: Tensor  # the targets, if the head gets only those
        self.request = fast._request or self._request_of_user()
        self.inputs = fast._without_columns(self.inputs)
        if self.request.layout is not None:
            self.route = self._choose_route(self.request.layout)

    @cached_property
    def _findings(self) -> Findings:
        return Findings(self._model, self._fast.ordinary(self._model))

    @property
    def _bucketed(self) -> bool:
        """Whether to round the sizes up, so that few shapes occur."""
        return self._compiling or self.inputs["input_ids"].device.type in GRAPH_FOR_EACH_SHAPE

    def _request_of_user(self) -> Request:
        """What the mode and the inputs ask for. This also prepares the inputs and their loss."""
        labels, inputs = self.inputs.get("labels"), unguarded(self.inputs)
        layout = self._layout(inputs)
        trains = self._fast.automatic and self._model.training and isinstance(labels, Tensor)
        if layout is not None and (trains or layout.packed) and inputs["input_ids"].is_cpu:
            inputs = batch_to(inputs, self._findings.device)  # now that the layout is read
        signature = self._findings.signature
        if not (signature.takes("position_ids") or (layout is not None and layout.shares_rows)):
            inputs.pop("position_ids", None)  # which only our signature made Trainer keep

        if self._fast.automatic and isinstance(labels, Tensor):
            with_pad = {**inputs, LABEL_PAD: label_pad_of(labels)}
            self._loss = self._batch_loss(with_pad, trains=trains)
        self.inputs = signature.accepted(inputs) if self._loss is None else self._loss.inputs()
        if isinstance(labels, Tensor) and "labels" in self.inputs and self._needs_guard(labels):
            self.inputs["labels"] = labels.to(inputs["labels"].device)
        return Request(layout, self._loss if trains and not self._fast.keep_logits else None)

    def _batch_loss(self, inputs: Inputs, *, trains: bool) -> BatchLoss | None:
        """None where the model's own loss needs no correction and can have no saving."""
        weighted, counted = (inputs.get(name) is not None for name in (LOSS_WEIGHTS, COUNT))
        if WeightedLabels.is_on(self.inputs["labels"]) and not weighted:
            return None  # the caller has kept the weights back
        own = self._findings.own_loss(inputs)
        if own.exists and (weighted or counted or (trains and own.plain)):
            return BatchLoss(own, {**inputs, "labels": scored_labels(inputs, own)})
        return None

    def _needs_guard(self, labels: Tensor) -> bool:
        """An unweighted loss must still fail, and a loss of the user's may look for the pad id."""
        if self._loss is not None:
            return False
        if WeightedLabels.is_on(labels):
            return not self._findings.signature.takes_weights
        return PaddedLabels.is_on(labels) and self._findings.user_code.sees_logits

    def _layout(self, inputs: Inputs) -> BatchLayout | None:
        """None where the inputs have no rows of ids. Packed rows that it misses are refused."""
        ids = inputs.get("input_ids")
        has_rows = isinstance(ids, Tensor) and ids.ndim == 2 and ids.numel() > 0
        layout = BatchLayout.of(inputs) if has_rows else None
        if layout is not None and layout.packed:
            if inputs.get(PACKED) is None and padding_index(self._model) is not None:
                warn_of_unmarked_packing()  # even with no restart, its positions will move
            return layout

        has_packed_mask = PackedInput.is_on(self.inputs.get("attention_mask"))
        if has_packed_mask or (layout is None and _are_packed_without_ids(inputs)):
            raise ValueError(
                "These rows are packed, so fast_model needs their position_ids, and their "
                "input_ids and attention_mask of shape (batch, length). Pass those, or a mask of "
                "your own that keeps the sequences apart."
            )
        return layout

    def _choose_route(self, layout: BatchLayout) -> Route | None:
        fast, findings, request = self._fast, self._findings, self.request
        labelled = self._model.training and self.inputs.get("labels") is not None
        if not (request.loss_only or layout.packed or fast.keep_logits or labelled):
            return None
        level = logging.WARNING if fast.automatic else logging.INFO
        if fast.hooks is not None:
            fast.hooks.attach(self._model, findings.structure)
        savings, user = findings.savings(fast.hooks, self.inputs, level), findings.user_code
        if user.sees_padding or user.encoder or (user.forward and not fast.keep_logits):
            findings.log_once(level, "savings that your hooks or code could notice are off")

        covered = findings.cover(self.inputs)
        at_targets = (
            TARGETS_ONLY in savings
            and covered
            and (request.loss is not None or request.target_logits)
            and layout.targets is not None
            and not user.sees_logits
        )
        unread = at_targets or request.loss_only or not savings.returns_tokens
        given_up = fast.keep_logits or (unread and not user.forward)  # the outputs at the padding
        may_unpad = covered and given_up and not user.sees_padding
        row = self._unpad_or_mask(layout, savings, may_unpad=may_unpad)
        if not at_targets:
            if request.target_logits:
                self.inputs.pop("labels", None)  # as nobody wants the loss
            return None if row is None else Route(row)

        device = self.inputs.pop("labels").device
        self._places = from_host(layout.scored(savings.shift), device)
        route = Route.to_targets(layout, row, savings.shift, device, bucketed=self._bucketed)
        may_chunk = CHUNKS in savings and not request.target_logits
        route.stops_early = may_chunk and self._pays_to_chunk(self._places)
        route.narrows = LAST_LAYER in savings and not user.encoder
        return route

    def _pays_to_chunk(self, targets: Tensor) -> bool:
        """On an accelerator, a single chunk takes more launches than the ordinary loss."""
        vocabulary = self._model.get_output_embeddings().out_features
        return targets.is_cpu or len(targets) > chunk_rows(vocabulary, targets.device)

    def _unpad_or_mask(
        self, layout: BatchLayout, savings: Savings, *, may_unpad: bool
    ) -> UnpaddedRow | None:
        """Return the encoder's flat row, or else give the inputs the mask that they need."""
        user, hooks = self._findings.user_code, self._fast.hooks
        device, unpadding = self.inputs["input_ids"].device, savings.unpadding
        idle = may_unpad and not user.encoder and _has_idle_padding(layout, savings)
        if unpadding is None or user.encoder or hooks is None:
            self.inputs = self._findings.with_dense_mask(self.inputs, layout)
        else:
            hooks.route_attention(self._model)
            wanted = layout.packed or (idle and self._pays_to_unpad(layout, unpadding))
            if wanted and layout.real.any():
                return UnpaddedRow(layout, unpadding, device, bucketed=self._bucketed)
            full = layout.sequences is not None and layout.real.all()
            if full and self.inputs.get("position_ids") is None and not any(user):
                self.inputs["attention_mask"] = None

        # Given a mask of ones and zeros, transformers would wait for the device to read it.
        if idle and savings.mask_format is not None and not layout.packed:
            allowed = block_diagonal(layout, device)
            self.inputs["attention_mask"] = savings.mask_format(self._model, allowed)
        return None

    def _pays_to_unpad(self, layout: BatchLayout, unpadding: Unpadding) -> bool:
        padding = np.count_nonzero(~layout.real)
        if padding < unpadding.kernel.least_padding * layout.real.size:
            return False
        width = self._model.config.get_text_config().hidden_size
        return self.inputs["input_ids"].is_cpu or padding * width**2 >= _LEAST_WORK

    @torch.compiler.disable
    def finish(self, outputs: Any) -> object:
        loss = None if self._loss is None else self._loss.of(outputs)
        return outputs if loss is None else with_loss(outputs, loss)

    @torch.compiler.disable
    def scorer(self, outputs: Mapping[str, Any]) -> Callable[[], Scores]:
        """What computes the cross-entropy, when the head has run at the targets only."""
        route, loss, logits = self.route, self.request.loss, logits_in(outputs)
        assert route is not None
        assert loss is not None
        assert logits is not None
        targets = loss.targets_at(self._places)
        targets["guess"] = not self._model.training
        if route.hidden is None:
            return partial(score_logits, logits.squeeze(0), **targets)
        hidden = route.hidden[0, : len(self._places)].to(route.dtype)
        weight = self._model.get_output_embeddings().weight
        return partial(score_in_chunks, hidden, weight, logits.flatten(), **targets)

    @torch.compiler.disable
    def finish_at_targets(self, scores: Scores) -> TargetOutput:
        assert self.request.loss is not None
        return self.request.loss.of_scores(scores)


def _are_packed_without_ids(inputs: Inputs) -> bool:
    """For a call with `inputs_embeds`, or with ids of another shape."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if not isinstance(positions, Tensor):
        return inputs.get(PACKED) is not None and bool(torch.as_tensor(inputs[PACKED]).any())
    if mask is not None and getattr(mask, "shape", None) != positions.shape:
        return False  # the caller's own mask
    rows = positions.reshape(-1, positions.shape[-1])
    columns = {"input_ids": rows, "position_ids": rows}
    if mask is not None:
        columns["attention_mask"] = mask.reshape(rows.shape)
    if inputs.get(PACKED) is not None:
        columns[PACKED] = torch.as_tensor(inputs[PACKED]).any()
    return BatchLayout.of(columns).shares_rows


def _has_idle_padding(layout: BatchLayout, savings: Savings) -> bool:
    """Whether there is padding, and neither the model nor a target needs the outputs there."""
    if layout.sequences is None or not 0 < layout.real.mean() < 1:
        return False
    if not (savings.left_padding or layout.real[:, 0].all()):
        return False
    shift = savings.shift
    return layout.targets is None or bool(layout.real.take(layout.scored(shift) - shift).all())
