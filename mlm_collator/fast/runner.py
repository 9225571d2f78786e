"""Runs a model for our own callers: through its wrappers, with or without the savings."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from ..columns import IGNORE_INDEX
from .batch_layout import BatchLayout
from .checks import changes
from .checks.dry_run import Inputs
from .checks.findings import Findings
from .install import TemporaryInstall, installed, unwrapped
from .loss.batch_loss import BatchLoss
from .loss.cross_entropy import Scores, score_logits
from .loss.detection import OwnLoss
from .outputs import TargetOutput, logits_at_targets
from .request import ORDINARY, Request
from .route import Wanted


class ModelRunner:
    """`model` is the caller's own. The wrapper that synchronises the ranks comes with each call."""

    def __init__(self, model: nn.Module, *, fast: bool) -> None:
        self.model, self._inner, self._fast = model, unwrapped(model), fast
        self._wrappers = set(model.modules()) - set(self._inner.modules())  # such as peft's
        self._install = TemporaryInstall(self._inner)

    def with_savings(self) -> AbstractContextManager[None]:
        """Calls take the savings within this. It must last through their backward passes."""
        return self._install.active() if self._fast else nullcontext()

    @property
    def recomputes_layers(self) -> bool:
        """Whether the backward pass may call layers again, as under gradient checkpointing."""
        return any(
            getattr(module, "gradient_checkpointing", False) or hasattr(module, "checkpoint_fn")
            for module in self._inner.modules()
        )

    def own_loss(self, batch: Inputs) -> OwnLoss:
        own = self._findings().own_loss(batch)
        if own.binary:
            raise ValueError(
                f"{own.model_name} expects binary labels, but the collator's labels are token ids. "
                "Use a masked-LM class, or wrap it in a module that makes its labels."
            )
        return own

    def with_dense_mask(self, inputs: Inputs, layout: BatchLayout) -> dict[str, Any]:
        """Inputs with which any ordinary forward pass keeps packed sequences apart."""
        return self._findings().with_dense_mask(inputs, layout)

    def outputs(self, wrapper: nn.Module, inputs: Inputs, layout: BatchLayout) -> Any:
        return self._call(wrapper, inputs, Request(layout))

    def loss(
        self,
        wrapper: nn.Module,
        inputs: Inputs,
        layout: BatchLayout,
        *,
        loss_only: bool = True,
        smoothing: float = 0.0,
        step_weight: Tensor | float | None = None,
    ) -> tuple[Tensor, Any]:
        """The batch's `BatchLoss`, and the outputs, which lack logits only if `loss_only`."""
        own = self.own_loss(inputs)
        batch_loss = BatchLoss(own, inputs, smoothing, step_weight)
        features = batch_loss.inputs()
        if own.sparse and own.plain and not loss_only:
            del features["labels"]  # so that there are logits everywhere
        if own.has_decoder_cache:  # T5's decoder has a config in which Trainer leaves it on
            features.setdefault("use_cache", False)
        request = Request(layout, Wanted.LOSS, batch_loss) if loss_only else Request(layout)
        outputs = self._call(wrapper, features, request)
        if (loss := batch_loss.of(outputs)) is None:
            raise ValueError(
                f"{own.model_name} returns neither a loss nor logits for each token. Use a "
                "masked-LM class, or return a loss from its forward."
            )
        if isinstance(outputs, TargetOutput):
            outputs.scores = batch_loss.scores
        return loss, outputs

    def target_logits(
        self, wrapper: nn.Module, inputs: Inputs, layout: BatchLayout
    ) -> Tensor | None:
        """(targets, vocabulary), or None if the logits do not line up with the labels."""
        request = Request(layout, Wanted.TARGET_LOGITS)
        outputs = self._call(wrapper, self.own_loss(inputs).accepted(inputs), request)
        return logits_at_targets(outputs, inputs["labels"])

    def scores(self, outputs: Any, batch: Inputs) -> Scores | None:
        """Each target's cross-entropy and likeliest id, if the logits line up with the labels."""
        if isinstance(outputs, TargetOutput):
            return outputs.scores
        labels, shift = batch["labels"], self.own_loss(batch).shift
        logits = None if shift is None else logits_at_targets(outputs, labels, shift)
        if logits is None:
            return None
        return score_logits(logits, labels[labels != IGNORE_INDEX], 0, guess=True)

    def _call(self, wrapper: nn.Module, inputs: Inputs, request: Request) -> Any:
        assert request.layout is not None
        is_fast = self._fast and installed(self._inner) is not None
        if not is_fast or self._is_intercepted():
            inputs, request = self.with_dense_mask(inputs, request.layout), ORDINARY
        return self._call_with(wrapper, request, **inputs)

    def _is_intercepted(self) -> bool:
        """Whether the inputs or outputs may change between this call and the model's `forward`."""
        adapter = getattr(self.model, "active_peft_config", None)
        if getattr(adapter, "is_prompt_learning", False):  # it puts positions before each row
            return True
        return bool(changes.with_user_hooks(self._wrappers)) or self._findings().user_code.around

    def _call_with(self, wrapper: nn.Module, request: Request, /, **inputs: Any) -> Any:
        fast = installed(self._inner)
        with nullcontext() if fast is None else fast.serving(request):
            return wrapper(**inputs)

    def _findings(self) -> Findings:
        fast = installed(self._inner)
        forward = self._inner.forward if fast is None else fast.ordinary(self._inner)
        return Findings(self._inner, forward, self._call_for_check)

    def _call_for_check(self, **inputs: Any) -> Any:
        with changes.without_user_hooks(self.model):
            return self._call_with(self.model, ORDINARY, **inputs)
