"""Verifies each saving on a model. A saving is kept only if it gives the ordinary result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...calling import Forward, Inputs
from ...columns import PACKED
from ..attention import dispatch
from ..attention.kernels import FlashAttention, PaddedAttention
from ..attention.packed_mask import Format, formats_for
from ..batch_layout import BatchLayout, from_host
from ..hooks import HookPlan, SavingHooks
from ..loss.detection import OwnLoss, read_loss
from ..outputs import logits_in, loss_in, relative_error, tensors_in
from ..route import Head
from ..unpadding import UnpaddedRow, Unpadding
from .changes import modules_of, outside_the_encoder
from .dry_run import Mismatch, dry_run, failure_of, unchanged, without_dormant_weights
from .samples import PackedSample, PaddedSample, check_window
from .verify_attention import LayerCall, check_kernel

NO_PADDING, TARGETS_ONLY, CHUNKS = "no padding", "logits at targets only", "logits in chunks"
LAST_LAYER, FLASH = "last layer at targets only", "flash attention"


@dataclass
class Savings:
    faults: dict[str, str | None] = field(default_factory=dict)  # by saving; None where it is on
    unpadding: Unpadding | None = None
    left_padding: bool = True  # false if the model reads a row's first position, padding or not
    mask_format: Format | None = None  # a dense mask that spares transformers a wait for the device
    takes_no_mask: bool = False  # on full rows
    narrows_padded_rows: bool = False  # LAST_LAYER holds for them too, and not only for a flat row
    head: Head = Head.EVERYWHERE
    shift: int = 0
    returns_tokens: bool = True  # some output has a value for each position

    def __contains__(self, saving: str) -> bool:
        return saving in self.faults and self.faults[saving] is None

    @property
    def lacks_a_large_one(self) -> bool:
        return any(self.faults.get(saving) for saving in (NO_PADDING, TARGETS_ONLY))

    def __str__(self) -> str:
        on = ", ".join(name for name in self.faults if name in self) or "none"
        off = [f"{name} ({fault})" for name, fault in self.faults.items() if fault]
        return f"on: {on}" + (f"; off: {', '.join(off)}" if off else "")


class Verifier:
    """Checks the savings on one model, with samples that have the same columns as `like`."""

    def __init__(
        self, model: Any, forward: Forward, hooks: SavingHooks | None, like: Inputs
    ) -> None:
        self._model, self._forward, self._hooks, self._like = model, forward, hooks, like
        self._device = like["input_ids"].device
        self._savings = Savings()
        kind = self._device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._check_unchanged = unchanged(partial(modules_of, model))
        self._check_head_unchanged = unchanged(partial(outside_the_encoder, model))

    def run(self) -> Savings:
        routed = [] if self._hooks is None else dispatch.route(self._model.base_model)
        with dry_run(self._model, self._device), without_dormant_weights(self._model):
            self._try(NO_PADDING, self._unpadding)
            if NO_PADDING in self._savings and "position_ids" not in self._like:
                self._savings.takes_no_mask = not failure_of(self._no_mask)
            if "labels" in self._like:
                self._try(TARGETS_ONLY, self._targets_only)
            if self._savings.head is Head.AT_TARGETS:
                self._try(CHUNKS, self._chunks)
                self._try(LAST_LAYER, self._last_layer)
            if self._device.type != "cpu" and self._hooks is not None:
                self._savings.mask_format = self._mask_format()
            # Last, as the other checks run without autocast, and this kernel needs half precision.
            if NO_PADDING in self._savings and self._device.type in FlashAttention.devices:
                self._try(FLASH, self._flash_attention)
        dispatch.unroute(routed)
        return self._savings

    def _try(self, saving: str, check: Callable[[], None]) -> None:
        no_encoder = "it has no transformers encoder with a head on it"
        self._savings.faults[saving] = no_encoder if self._hooks is None else failure_of(check)

    @property
    def _encoder_inputs(self) -> list[Unpadding | None]:
        """Each form in which the encoder may get a batch: as a flat row, and as padded rows."""
        unpadding = self._savings.unpadding
        return [None] if unpadding is None else [unpadding, None]

    @cached_property
    def _sample(self) -> PaddedSample:
        return PaddedSample(self._model, self._forward, self._like, "left")

    def _run(self, inputs: Inputs, plan: HookPlan) -> object:
        assert self._hooks is not None
        plain = {name: values for name, values in inputs.items() if name != PACKED}
        return self._hooks.run(self._forward, plain, plan)

    def _unpadded(self, inputs: Inputs, unpadding: Unpadding) -> object:
        row = _NoisyPadding(BatchLayout.of(inputs), unpadding, self._device)
        return self._run(inputs, HookPlan(row))

    def _unpadding(self) -> None:
        encoder = self._model.base_model
        dispatch.check_routable(encoder)
        check_window(self._model)
        unpadding = Unpadding.suggested_by(encoder, self._device)
        run = partial(self._unpadded, unpadding=unpadding)
        if failure_of(partial(self._sample.check, run)):
            self._sample = PaddedSample(self._model, self._forward, self._like, "right")
            self._sample.check(run)
            self._savings.left_padding = False
        if "position_ids" in self._like:
            PackedSample(self._model, self._forward, self._like).check(run)
        if unpadding.kernel is PaddedAttention:
            for call in self._layer_calls(unpadding):
                check_kernel(PaddedAttention, call, self._device)
        self._check_unchanged()
        self._savings.unpadding = unpadding
        shape = self._sample.inputs["input_ids"].shape
        self._savings.returns_tokens = any(
            each.ndim > 2 or each.shape == shape for each in tensors_in(self._sample.outputs)
        )

    def _no_mask(self) -> None:
        full_rows = PaddedSample(self._model, self._forward, self._like, None)
        full_rows.check(lambda inputs: self._forward(**{**inputs, "attention_mask": None}))

    def _layer_calls(self, unpadding: Unpadding) -> set[LayerCall]:
        """Each way in which the model calls its attention, under the real calls' autocast."""
        calls = set()

        class Recording(PaddedAttention):
            def __call__(self, *arguments: Any) -> Tensor:
                calls.add(LayerCall.of(arguments[:3], arguments[3]))
                return super().__call__(*arguments)

        with torch.autocast(self._device.type, self._autocast, enabled=self._autocast is not None):
            self._unpadded(self._sample.inputs, replace(unpadding, kernel=Recording))
        return calls

    def _flash_attention(self) -> None:
        unpadding = self._savings.unpadding
        assert unpadding is not None
        if unpadding.kernel is FlashAttention:  # the model's own
            return
        for call in self._layer_calls(unpadding):
            if call.options.eager or call.dtype.itemsize > 2:
                raise Mismatch("it needs sdpa attention in half precision")
            check_kernel(FlashAttention, call, self._device)
        self._savings.unpadding = replace(unpadding, kernel=FlashAttention)

    def _mask_format(self) -> Format | None:
        def check(format: Format) -> None:
            def run(inputs: Inputs) -> object:
                mask = format(self._model, BatchLayout.of(inputs), self._device)
                return self._forward(**{**inputs, **mask})

            check_window(self._model)
            self._sample.check(run)
            self._check_unchanged()

        formats = formats_for(self._model) if "attention_mask" in self._like else []
        return next((each for each in formats if not failure_of(partial(check, each))), None)

    def _targets_only(self) -> None:
        sample, savings = self._sample, self._savings
        if sample.inputs["labels"].shape != sample.inputs["input_ids"].shape:
            raise Mismatch("its labels are not one for each token")
        own = read_loss(
            OwnLoss.of_signature(self._model, self._forward), self._forward, sample.inputs
        )
        self._check_head_unchanged()
        if not own.plain and own.shift == 0 and self._has_second_head():
            for unpadding in self._encoder_inputs:
                self._check_own_loss_at_targets(unpadding)
            savings.head = Head.AT_TARGETS_WITH_OWN_LOSS
            return
        if not own.plain or own.shift is None:
            raise Mismatch("its loss is not just the cross-entropy of its logits")
        outputs = sample.outputs if isinstance(sample.outputs, Mapping) else {"a tuple": None}
        if others := outputs.keys() - {"loss", "logits", "cache", "past_key_values"}:
            raise Mismatch(f"it also returns {', '.join(sorted(others))}")
        savings.shift = own.shift
        for unpadding in self._encoder_inputs:
            self._check_at_targets(unpadding, narrows=False)
        savings.head = Head.AT_TARGETS

    def _has_second_head(self) -> bool:
        """Whether its other outputs are a vector for each row, such as a sentence pair's logits."""
        outputs = self._sample.outputs
        if not isinstance(outputs, Mapping):
            return False
        known = loss_in(outputs), logits_in(outputs)
        others = [each for each in tensors_in(outputs) if not any(each is one for one in known)]
        return bool(others) and all(each.ndim == 2 for each in others)

    def _check_own_loss_at_targets(self, unpadding: Unpadding | None) -> None:
        """Given the targets' states and labels alone, it must compute all else as before."""
        sample = self._sample
        layout = BatchLayout.of(sample.inputs)
        row = None if unpadding is None else _NoisyPadding(layout, unpadding, self._device)
        plan = HookPlan.to_targets_after_pooler(layout, row, self._device, bucketed=True)
        targets = len(layout.scored(0))
        labels = plan.labels_at_targets(sample.inputs["labels"], targets)
        outputs = self._run(sample.inputs | {"labels": labels}, plan)

        logits = logits_in(outputs)
        sample.check_logits(None if logits is None else logits[0, :targets], shift=0)
        for found, expected in zip(tensors_in(outputs), tensors_in(sample.outputs), strict=True):
            if found is not logits and not relative_error(found, expected) <= sample.tolerance:
                raise Mismatch("its loss or its second head reads more than the targets")

    def _last_layer(self) -> None:
        def holds(unpadding: Unpadding | None) -> bool:
            return not failure_of(partial(self._check_at_targets, unpadding, narrows=True))

        self._check_unchanged()
        drops_layers = getattr(self._model.config, "layerdrop", 0)  # which a check cannot show
        if drops_layers or not holds(self._savings.unpadding):
            raise Mismatch("its layers do not allow it")
        self._savings.narrows_padded_rows = self._savings.unpadding is None or holds(None)

    def _check_at_targets(self, unpadding: Unpadding | None, *, narrows: bool) -> None:
        logits = logits_in(self._at_targets(unpadding, narrows=narrows)[0])
        self._sample.check_logits(
            None if logits is None else logits.squeeze(0), self._savings.shift
        )

    def _at_targets(
        self, unpadding: Unpadding | None, *, stops_early: bool = False, narrows: bool = False
    ) -> tuple[object, HookPlan]:
        inputs = dict(self._sample.inputs)
        layout = BatchLayout.of(inputs)
        del inputs["labels"]
        row = None if unpadding is None else UnpaddedRow(layout, unpadding, self._device)
        plan = HookPlan.to_targets(layout, row, self._savings.shift, self._device)
        plan.stops_early = stops_early
        plan.narrows = narrows
        return self._run(inputs, plan), plan

    def _chunks(self) -> None:
        layer = self._model.get_output_embeddings()
        if type(layer) is not nn.Linear:
            raise Mismatch("its output layer is not a plain Linear")
        outputs, plan = self._at_targets(None, stops_early=True)
        if plan.hidden is None:
            raise Mismatch("it does not call its output layer")
        bias: Any = logits_in(outputs)
        logits = nn.functional.linear(plan.hidden.to(layer.weight.dtype), layer.weight) + bias
        self._sample.check_logits(logits[0], self._savings.shift)

        # Small logits pass through a soft cap unchanged, so see that large ones do too.
        large = torch.linspace(-50, 50, layer.out_features, device=self._device)
        with layer.register_forward_hook(lambda _, __, output: output + large):
            raised: Any = logits_in(self._at_targets(None, stops_early=True)[0])
        if relative_error(raised, bias + large) > 1e-2:
            raise Mismatch("it transforms its logits")


class _NoisyPadding(UnpaddedRow):
    """Fills the padding with large values, so that a head which reads it cannot pass by luck."""

    def restore(self, flat: Tensor) -> Tensor:
        restored = super().restore(flat)
        padding = from_host(~self.host_real, flat.device).view(*self.shape, 1)
        noise = torch.linspace(-30, 30, flat.shape[-1]).to(flat)
        return torch.where(padding, restored + noise, restored)
