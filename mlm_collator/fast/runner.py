"""Runs a model for our own callers: through its wrappers, with or without the savings."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..calling import Inputs
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS
from ..compat import overriding
from .batch_layout import BatchLayout
from .checks import changes
from .checks.findings import USER_CODE, Findings
from .checks.snapshot import ModelSnapshot
from .install import TemporaryInstall, installed, unwrapped
from .loss.batch_loss import BatchLoss
from .loss.cross_entropy import Scores, score_logits
from .loss.detection import OwnLoss
from .outputs import TargetOutput, logits_at_targets
from .request import ORDINARY, Request
from .route import Wanted


class ModelRunner:
    """`model` is the caller's own. The wrapper that synchronises the ranks comes with each call.

    It takes the model to be as it was at the latest `look_at_the_model`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        fast: bool,
        has_replicas: bool = False,
        log_level: int = logging.INFO,
    ) -> None:
        """With `has_replicas`, `DataParallel` splits each batch, so its layout means nothing."""
        self.model, self.inner = model, unwrapped(model)
        self._fast, self._log_level = fast and not has_replicas, log_level
        self.passes_guards_on = not has_replicas  # DataParallel makes plain tensors
        self.calls_for_the_loss = 0  # that asked for nothing else
        self._wrappers = set(model.modules()) - set(self.inner.modules())  # such as peft's
        self._install = TemporaryInstall(self.inner)
        self._latest: tuple[Findings, ModelSnapshot] | None = None

    @contextmanager
    def with_savings(self) -> Iterator[None]:
        """Calls take the savings within this. It must last through their backward passes."""
        with self._install.active() if self._fast else nullcontext():
            self._latest = None
            try:
                yield
            finally:
                self._latest = None

    def look_at_the_model(self) -> Findings:
        """Notice what the user has changed."""
        if self._latest is None or not self._latest[1].holds():
            fast = installed(self.inner)
            forward = self.inner.forward if fast is None else fast.ordinary(self.inner)
            findings = Findings(self.inner, forward, self._call_for_check)
            self._latest = findings, ModelSnapshot(self.inner)
        return self._latest[0]

    @property
    def findings(self) -> Findings:
        return self.look_at_the_model() if self._latest is None else self._latest[0]

    @property
    def recomputes_layers(self) -> bool:
        return changes.recomputes_layers(self.inner)

    def tell_once(self, lost_savings: str) -> None:
        if self._fast:
            self.findings.log_once(self._log_level, lost_savings)

    def own_loss(self, batch: Inputs, label_pad: int = IGNORE_INDEX) -> OwnLoss:
        own = self.findings.own_loss(batch, label_pad, may_get_count=self.passes_guards_on)
        if own.binary:
            raise ValueError(
                f"{own.model_name} expects binary labels, but the collator's labels are token ids. "
                "Use a masked-LM class, or wrap it in a module that makes its labels."
            )
        return own

    def with_dense_mask(self, inputs: Inputs, layout: BatchLayout) -> dict[str, Any]:
        """Inputs with which any ordinary forward pass keeps packed sequences apart."""
        return self.findings.with_dense_mask(inputs, layout)

    def outputs(self, wrapper: nn.Module, inputs: Inputs, layout: BatchLayout) -> Any:
        return self._call(wrapper, inputs, Request(layout))

    def loss(
        self,
        wrapper: nn.Module,
        inputs: Inputs,
        layout: BatchLayout,
        own: OwnLoss,
        *,
        loss_only: bool = True,
        smoothing: float = 0.0,
    ) -> tuple[Tensor, Any]:
        """The batch's mean loss, and the outputs, which lack logits only if `loss_only`."""
        batch_loss = BatchLoss(own, inputs, smoothing, has_a_target=True)
        features = batch_loss.inputs()
        if own.sparse and own.plain and not loss_only:
            del features["labels"]  # so that there are logits everywhere
        if own.has_decoder_cache:  # T5's decoder has a config in which Trainer leaves it on
            features.setdefault("use_cache", False)
        self.calls_for_the_loss += loss_only
        request = Request(layout, Wanted.LOSS, batch_loss) if loss_only else Request(layout)
        reads_logits = bool(smoothing) or (LOSS_WEIGHTS in inputs and not own.takes_weights)
        with self._with_inner_logits() if reads_logits or not loss_only else nullcontext():
            outputs = self._call(wrapper, features, request)
        if (loss := batch_loss.of(outputs)) is None:
            raise ValueError(
                f"{own.model_name} returns neither a loss nor logits for each token. Use a "
                "masked-LM class, or return a loss from its forward."
            )
        if isinstance(outputs, TargetOutput):
            outputs.scores = batch_loss.scores
        return loss, outputs

    @contextmanager
    def _with_inner_logits(self) -> Iterator[None]:
        """A fast model within a module of the user's would return no logits in training."""
        parts = self.inner.modules() if self.findings.user_code.forward else ()
        with ExitStack() as stack:
            for fast in (installed(part) for part in parts if part is not self.inner):
                if fast is not None:
                    stack.enter_context(overriding(fast, keep_logits=True))
            yield

    def target_logits(
        self, wrapper: nn.Module, inputs: Inputs, layout: BatchLayout
    ) -> Tensor | None:
        """(targets, vocabulary), or None if the logits do not line up with the labels."""
        request = Request(layout, Wanted.TARGET_LOGITS)
        outputs = self._call(wrapper, self.own_loss(inputs).accepted(inputs), request)
        return logits_at_targets(outputs, inputs["labels"])

    def _call(self, wrapper: nn.Module, inputs: Inputs, request: Request) -> Any:
        assert request.layout is not None
        is_fast = self._fast and installed(self.inner) is not None
        if is_fast and self._is_intercepted():
            self.tell_once(USER_CODE)
            is_fast = False
        if not is_fast:
            return self._call_with(
                wrapper, ORDINARY, **self.with_dense_mask(inputs, request.layout)
            )
        request = replace(request, findings=self.findings, log_level=self._log_level)
        return self._call_with(wrapper, request, **inputs)

    def _is_intercepted(self) -> bool:
        """Whether the inputs or outputs may change between this call and the model's `forward`."""
        adapter = getattr(self.model, "active_peft_config", None)
        if getattr(adapter, "is_prompt_learning", False):  # it puts positions before each row
            return True
        return bool(changes.with_user_hooks(self._wrappers)) or self.findings.user_code.around

    def _call_with(self, wrapper: nn.Module, request: Request, /, **inputs: Any) -> Any:
        fast = installed(self.inner)
        with nullcontext() if fast is None else fast.serving(request):
            return wrapper(**inputs)

    def _call_for_check(self, **inputs: Any) -> Any:
        with changes.without_user_hooks(self.model):
            return self._call_with(self.model, ORDINARY, **inputs)


def target_scores(outputs: Any, labels: Tensor, shift: int | None) -> Scores | None:
    """Each target's cross-entropy and likeliest id, if the logits line up with the labels."""
    if isinstance(outputs, TargetOutput):
        return outputs.scores
    logits = None if shift is None else logits_at_targets(outputs, labels, shift)
    if logits is None:
        return None
    return score_logits(logits, labels[labels != IGNORE_INDEX], 0, guess=True)
