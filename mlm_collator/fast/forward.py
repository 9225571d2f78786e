"""The forward pass of a fast model.

A call that needs no correction and can have no saving goes straight to the model's own `forward`.
For any other, `request.py` says what it is for, `route.py` chooses what the encoder and the head
get, and `call.py` arranges that through the hooks of `hooks.py`.

With every saving on, the hooks amount to these lines, in a model whose own code still runs:

    real = attention_mask == 1                       # (batch, length)
    ids, labels = input_ids[real], labels[real]      # (tokens,), with no padding
    states = encoder(ids, positions_within_each_sequence, attention_within_each_sequence)
    is_target = labels != -100
    hidden = head_before_its_output_layer(states[is_target])  # (targets, width)
    loss = cross_entropy(hidden @ output_weight.T + output_bias, labels[is_target])  # in chunks
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import compat
from ..calling import Forward, Inputs
from ..columns import GUIDE_COLUMNS, LOSS_WEIGHTS, PACKED
from .call import Call
from .checks.findings import Findings
from .cpu.operators import FasterOperators
from .hooks import SavingHooks, by_name
from .loss.detection import COUNT
from .outputs import logits_in
from .replica import DataParallelWarning, replica_forward
from .request import Request, read_users_call
from .route import Head, Wanted
from .subclass import own_forward


class FastForward:
    """The model holds this, and so do its copies."""

    def __init__(self, model: Any, replacement: Forward | None) -> None:
        """`replacement` is a `forward` that was set on the model itself, as by a device map."""
        self.automatic = False  # whether the user's own calls are fast, or only `serving` ones
        self.keep_logits = False
        self._request: Request | None = None
        self._replacement = replacement
        self.data_parallel_warning = DataParallelWarning()
        self._parameters = list(inspect.signature(self.ordinary(model)).parameters)
        has_head = isinstance(model, PreTrainedModel) and model.base_model is not model
        self.hooks = SavingHooks() if has_head else None

    def ordinary(self, model: nn.Module) -> Forward:
        # Pickle stores a bound method by its name, so a replacement may come back as our own.
        is_ours = getattr(self._replacement, "__func__", None) is type(model).forward
        return own_forward(model) if self._replacement is None or is_ours else self._replacement

    @contextmanager
    def serving(self, request: Request) -> Iterator[None]:
        """For a caller of ours, who reaches the model through DDP, FSDP or a compiler."""
        self._request = request
        try:
            yield
        finally:
            self._request = None

    def __call__(self, model: nn.Module, *args: Any, **kwargs: Any) -> object:
        if compat.is_replica(model):
            self.data_parallel_warning.show_once()
            return replica_forward(model, *args, **kwargs)
        inputs = by_name(self._parameters, args, kwargs)
        if self._request is None and not self._has_work(model, inputs):
            return self.ordinary(model)(*args, **self._without_columns(kwargs))
        return self._run(model, inputs, torch.compiler.is_compiling())

    def _has_work(self, model: nn.Module, inputs: Inputs) -> bool:
        if compat.is_exporting():  # a route depends on the values of a batch, and a graph cannot
            return False
        if inputs.get("position_ids") is not None and (self.automatic or PACKED in inputs):
            return True  # the rows may be packed
        if not self.automatic:
            return False
        has_labels = inputs.get("labels") is not None
        if inputs.get(COUNT) is not None or (has_labels and inputs.get(LOSS_WEIGHTS) is not None):
            return True
        may_save = self.keep_logits or (has_labels and model.training)
        return may_save and not compat.in_func_transform()

    def _without_columns(self, inputs: Inputs) -> dict[str, Any]:
        """Less those that Trainer passes only because `fast_model`'s signature names them."""
        extra = [name for name in (PACKED, *GUIDE_COLUMNS) if name not in self._parameters]
        return {name: inputs[name] for name in inputs if name not in extra}

    @torch.compiler.disable(recursive=False)  # a compiler starts its graphs within the model
    def _run(self, model: Any, inputs: Inputs, compiling: bool) -> object:
        call, forward = self._prepared_call(model, inputs, compiling), self.ordinary(model)
        with FasterOperators() if call.swaps_operators else nullcontext():
            if call.plan is None or self.hooks is None:
                return call.ordinary_outputs(forward(**call.inputs))
            outputs = self.hooks.run(forward, call.inputs, call.plan)
        if call.route.head is Head.EVERYWHERE:
            return call.ordinary_outputs(outputs)
        if call.request.wanted is Wanted.TARGET_LOGITS:
            return {"logits": cast(Tensor, logits_in(outputs))[0]}
        if call.route.head is Head.AT_TARGETS_WITH_OWN_LOSS:
            return call.own_loss_outputs(outputs)
        score = call.scorer(outputs)
        return call.scored_outputs(score())  # called from here, so that a compiler sees it

    @torch.compiler.disable
    def _prepared_call(self, model: Any, inputs: Inputs, compiling: bool) -> Call:
        request, loss, findings = self._request, None, None
        if request is None:
            findings = Findings(model, self.ordinary(model))
            settings = {"automatic": self.automatic, "keep_logits": self.keep_logits}
            request, inputs, loss = read_users_call(model, inputs, findings, **settings)
        elif request.findings is not None:
            findings = request.findings.within_forward()
        inputs = self._without_columns(inputs)
        call = Call(model, request, inputs, loss, keep_logits=self.keep_logits, compiling=compiling)
        if findings is not None and call.may_save:
            call.prepare(findings, self.hooks)
        return call
