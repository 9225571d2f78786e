"""One call of a fast model: gathers the facts, takes the route, and makes the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from ..calling import Inputs
from .batch_layout import BatchLayout, bucket, from_host
from .checks import changes
from .checks.findings import USER_CODE, Findings
from .checks.verify import CHUNKS, LAST_LAYER, Savings
from .cpu import operators
from .cpu.processor import is_underused_by_mkl
from .cpu.products import IMAGES
from .hooks import HookPlan, SavingHooks
from .loss.batch_loss import BatchLoss
from .loss.cross_entropy import Scores, chunk_rows, score_in_chunks, score_logits
from .outputs import TargetOutput, logits_in, loss_in, with_loss
from .request import Request
from .route import Facts, Head, Route, Rows, Wanted, can_flatten, choose_route
from .unpadding import UnpaddedRow

# On an accelerator, unpadding adds up to 12 launches to a layer, or about 0.1 ms, and each position
# that it skips saves 72 * width**2 FLOPs. So at 25 TFLOP/s it pays from this much padding times
# width**2: 57 positions in BERT-base, and 2,048 in a model of width 128.
LEAST_WORK = 2**25
GRAPH_FOR_EACH_SHAPE = ("mps",)  # these devices compile and keep one, as `torch.compile` does


class Call:
    """After `prepare`, run the model on `inputs` under `plan`, and hand its outputs back."""

    def __init__(
        self,
        model: Any,
        request: Request,
        inputs: Inputs,
        loss: BatchLoss | None,
        *,
        keep_logits: bool,
        compiling: bool,
    ) -> None:
        """`loss` is to replace the model's own in its ordinary outputs."""
        self._model, self._loss = model, loss
        self._keep_logits, self._compiling = keep_logits, compiling
        self.request, self.inputs = request, dict(inputs)
        self.route = Route(Rows.AS_GIVEN)
        self.plan: HookPlan | None = None  # None if the hooks have nothing to do
        self.swaps_operators = False

    @property
    def may_save(self) -> bool:
        if (layout := self.request.layout) is None:
            return False
        trains = self._model.training and self.inputs.get("labels") is not None
        can_skip_outputs = self._keep_logits or self.request.wanted is not Wanted.ALL
        return layout.packed or trains or can_skip_outputs

    def prepare(self, findings: Findings, hooks: SavingHooks | None) -> None:
        layout, log_level = self.request.layout, self.request.log_level
        assert layout is not None
        if hooks is not None:
            hooks.attach(self._model, findings.structure)
        savings = findings.savings(hooks, self.inputs, log_level)
        facts = self._facts(layout, findings, savings)
        self.route = choose_route(facts)
        _log_lost_savings(facts, findings, self.inputs, log_level)

        if not self._compiling and operators.pay_for(self._model, self.inputs["input_ids"]):
            # A layer that is computed again in the backward pass would meet torch's own operators.
            may_recompute = any(findings.user_code) or changes.recomputes_layers(self._model)
            self.swaps_operators = not (may_recompute and torch.is_grad_enabled())
        if hooks is not None and can_flatten(facts):
            hooks.route_attention(self._model)
        else:  # every rank checks the dense mask, whether or not its own rows are packed
            self.inputs = findings.with_dense_mask(self.inputs, layout)
        # With sizes that are rounded up, few shapes occur.
        bucketed = self._compiling or self._device.type in GRAPH_FOR_EACH_SHAPE
        row = self._prepare_rows(layout, savings, bucketed=bucketed)
        self._prepare_head(layout, savings, row, bucketed=bucketed)

    @property
    def _device(self) -> torch.device:
        return self.inputs["input_ids"].device

    def _facts(self, layout: BatchLayout, findings: Findings, savings: Savings) -> Facts:
        is_full = layout.sequences is not None and bool(layout.real.all())
        return Facts(
            self.request.wanted,
            self._keep_logits,
            findings.user_code,
            takes_flat_row=savings.unpadding is not None,
            verified_head=savings.head,
            takes_chunks=CHUNKS in savings,
            narrows_flat_row=LAST_LAYER in savings,
            narrows_padded_rows=savings.narrows_padded_rows,
            takes_no_mask=savings.takes_no_mask,
            takes_ready_mask=savings.mask_format is not None,
            returns_tokens=savings.returns_tokens,
            checks_cover_inputs=not findings.uncovered(self.inputs),
            is_packed=layout.packed,
            has_targets=self._has_targets(layout, savings),
            has_idle_padding=_has_idle_padding(layout, savings),
            needs_no_mask=is_full and self.inputs.get("position_ids") is None,
            unpadding_pays=self._unpadding_pays(layout, savings),
            chunks_pay=CHUNKS in savings and self._chunks_pay(layout, savings),
        )

    def _has_targets(self, layout: BatchLayout, savings: Savings) -> bool:
        if layout.targets is None:
            return False
        if savings.head is Head.AT_TARGETS_WITH_OWN_LOSS:  # whose mean over none would be NaN
            return len(layout.targets) > 0
        return self.request.loss is not None or self.request.wanted is Wanted.TARGET_LOGITS

    def _unpadding_pays(self, layout: BatchLayout, savings: Savings) -> bool:
        if savings.unpadding is None:
            return False
        padding = np.count_nonzero(~layout.real)
        if padding < savings.unpadding.kernel.least_padding * layout.real.size:
            return False
        if self._device.type == "cpu":
            return True
        return padding * self._model.config.get_text_config().hidden_size ** 2 >= LEAST_WORK

    def _chunks_pay(self, layout: BatchLayout, savings: Savings) -> bool:
        """On an accelerator, a single chunk takes more launches than the ordinary loss."""
        if self._device.type == "cpu" or layout.targets is None:
            return True
        vocabulary = self._model.get_output_embeddings().out_features
        return len(layout.scored(savings.shift)) > chunk_rows(vocabulary, self._device)

    def _prepare_rows(
        self, layout: BatchLayout, savings: Savings, *, bucketed: bool
    ) -> UnpaddedRow | None:
        rows = self.route.rows
        if rows is Rows.FLAT and layout.real.any():
            assert savings.unpadding is not None
            length = int(np.count_nonzero(layout.real))
            if bucketed:
                length = bucket(length)
            elif self.swaps_operators and is_underused_by_mkl() and length > 16 * IMAGES:
                length += -length % IMAGES
            return UnpaddedRow(layout, savings.unpadding, self._device, length=length)
        if rows is Rows.NO_MASK:
            self.inputs["attention_mask"] = None
        elif rows is Rows.READY_MASK:
            assert savings.mask_format is not None
            self.inputs |= savings.mask_format(self._model, layout, self._device)
        return None

    def _prepare_head(
        self, layout: BatchLayout, savings: Savings, row: UnpaddedRow | None, *, bucketed: bool
    ) -> None:
        if self.route.head is Head.EVERYWHERE:
            self.plan = None if row is None else HookPlan(row)
            if self.request.wanted is Wanted.TARGET_LOGITS:
                self.inputs.pop("labels", None)  # as nobody wants the loss
            return

        labels = self.inputs.pop("labels")
        self._places = from_host(layout.scored(savings.shift), labels.device)
        if self.route.head is Head.AT_TARGETS_WITH_OWN_LOSS:
            self.plan = HookPlan.to_targets_after_pooler(
                layout, row, labels.device, bucketed=bucketed
            )
            self.inputs["labels"] = self.plan.labels_at_targets(labels, len(self._places))
        else:
            self.plan = HookPlan.to_targets(
                layout, row, savings.shift, labels.device, bucketed=bucketed
            )
            self.plan.stops_early = self.route.in_chunks
            self.plan.narrows = self.route.narrows_last_layer

    # From what the model returned to the call's outputs

    @torch.compiler.disable
    def ordinary_outputs(self, outputs: Any) -> object:
        loss = None if self._loss is None else self._loss.of(outputs)
        return outputs if loss is None else with_loss(outputs, loss)

    @torch.compiler.disable
    def own_loss_outputs(self, outputs: Mapping[str, Any]) -> TargetOutput:
        """The loss, and as attributes the outputs of the other heads."""
        batch_loss, logits = self.request.loss, logits_in(outputs)
        assert logits is not None
        result = TargetOutput(loss_in(outputs) if batch_loss is None else batch_loss.of(outputs))
        others = {name: value for name, value in outputs.items() if name != "loss"}
        attributes: Any = vars(result)  # an assignment would make them outputs
        for name, value in others.items():
            attributes[name] = None if value is logits else value
        if batch_loss is not None and (self._compiling or not self._model.training):
            targets = batch_loss.targets_at(self._places, slots=logits.shape[1])
            scores = score_logits(logits[0], **targets, guess=True)
            batch_loss.scores = scores.first(len(self._places))
        return result

    @torch.compiler.disable
    def scorer(self, outputs: Mapping[str, Any]) -> Callable[[], Scores]:
        """What computes the cross-entropy, when the head has run at the targets only."""
        plan, loss, logits = self.plan, self.request.loss, logits_in(outputs)
        assert plan is not None
        assert plan.kept is not None
        assert loss is not None
        assert logits is not None
        # A compiled graph meets only the few sizes of `plan.kept`. Its spare places weigh nothing.
        targets = loss.targets_at(self._places, slots=len(plan.kept))
        targets["guess"] = not self._model.training
        if plan.hidden is None:
            return partial(score_logits, logits.squeeze(0), **targets)
        # The output layer was given nothing, so `logits` holds only its bias.
        hidden = plan.hidden[0].to(plan.dtype)
        weight = self._model.get_output_embeddings().weight
        return partial(score_in_chunks, hidden, weight, logits.flatten(), **targets)

    @torch.compiler.disable
    def scored_outputs(self, scores: Scores) -> TargetOutput:
        assert self.request.loss is not None
        return self.request.loss.of_scores(scores.first(len(self._places)))


def _has_idle_padding(layout: BatchLayout, savings: Savings) -> bool:
    if layout.sequences is None or not 0 < layout.real.mean() < 1:
        return False
    if not (savings.left_padding or layout.real[:, 0].all()):
        return False
    if layout.targets is None:
        return True
    predicting = layout.scored(savings.shift) - savings.shift
    return bool(layout.real.take(predicting).all())


def _log_lost_savings(facts: Facts, findings: Findings, inputs: Inputs, level: int) -> None:
    """Those that this call loses, though the model has passed their checks."""
    user = facts.user_code
    if user.sees_padding or user.encoder or (user.forward and not facts.keep_logits):
        findings.log_once(level, USER_CODE)
    elif not facts.checks_cover_inputs:
        names = ", ".join(findings.uncovered(inputs))
        findings.log_once(level, f"the speed-ups are off, as no check covers the input {names}")
