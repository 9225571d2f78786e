"""Detects what a model's own loss is, by watching it compute one."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...collators.guards import repadded
from ...columns import IGNORE_INDEX, LOSS_WEIGHTS, PACKED
from ..batch_layout import batch_to
from ..checks.dry_run import Forward, Inputs
from ..outputs import logits_at_targets, logits_in, loss_in, relative_error

COUNT = "num_items_in_batch"  # what Trainer calls the number of targets in a step
LABEL_PAD = "label_pad"  # an input of our own: what padded the labels before they held -100
_SAMPLE_LENGTH = 16
_SOFTMAXES = (F.cross_entropy, F.log_softmax, torch.log_softmax, Tensor.log_softmax)


@dataclass(frozen=True)
class OwnLoss:
    """What a model's `forward` takes, and what it does with its labels."""

    model_name: str
    parameters: frozenset[str]
    takes_any_keyword: bool
    has_decoder_cache: bool
    label_pad: int = IGNORE_INDEX  # a loss of the user's gets its labels as the collator made them
    exists: bool = True
    shift: int | None = None  # the logits at i predict the label at i + shift; None if unknown
    plain: bool = False  # it is the mean cross-entropy of those logits, and nothing more
    sparse: bool = False  # given labels, the model returns logits at the targets only
    binary: bool = False  # it expects binary labels, so token ids make nonsense of it

    @classmethod
    def of_signature(cls, model: nn.Module, forward: Forward) -> OwnLoss:
        """What is known without running the model."""
        parameters = inspect.signature(forward).parameters
        has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        return cls(
            type(model).__name__,
            frozenset(parameters),
            any(each.kind is each.VAR_KEYWORD for each in parameters.values()),
            has_decoder and "use_cache" in parameters,
        )

    @property
    def takes_weights(self) -> bool:
        return LOSS_WEIGHTS in self.parameters

    def takes(self, name: str) -> bool:
        return self.takes_any_keyword or name in self.parameters

    def accepted(self, inputs: Inputs) -> dict[str, Any]:
        """The inputs as the model gets them, less those about the loss that it does not take."""
        refused = [LABEL_PAD, *(name for name in ("labels", COUNT) if not self.takes(name))]
        if not self.takes_weights:
            refused.append(LOSS_WEIGHTS)
        accepted = {name: inputs[name] for name in inputs if name not in refused}
        if accepted.get("labels") is not None:
            accepted["labels"] = repadded(accepted["labels"], self.label_pad)
        return accepted


def detect_loss(unread: OwnLoss, forward: Forward, batch: Inputs, device: torch.device) -> OwnLoss:
    """Detect the loss on a short sample of a real batch. Call this within `dry_run`."""
    if "labels" not in unread.accepted(batch):
        return replace(unread, exists=False, shift=0)
    for length in (_SAMPLE_LENGTH, None):  # some models take no other length than their own
        with suppress(Exception):
            sample = batch_to(_sample_of(batch, length), device)
            return read_loss(unread, forward, sample)
    return unread  # the first real call will raise what the model has to say


def read_loss(unread: OwnLoss, forward: Forward, sample: Inputs) -> OwnLoss:
    """Run `forward` once. The sample's first column must hold no target."""
    labels = sample["labels"]
    with _Watcher() as watcher:
        outputs = forward(**unread.accepted(sample))
    loss, wanted = loss_in(outputs), labels[labels != IGNORE_INDEX]
    if loss is None:
        return replace(unread, exists=False, shift=0)

    for shift in (0, 1):
        logits = logits_at_targets(outputs, labels, shift)
        if logits is None or wanted.max() >= logits.shape[1]:
            continue
        mean = F.cross_entropy(logits.float(), wanted)
        precise = loss.element_size() >= 4
        slack = 1e-5 if precise else 2 * torch.finfo(loss.dtype).eps
        is_equal = math.isclose(float(loss.mean()), float(mean), rel_tol=slack)
        plain = is_equal and not watcher.saw_class_weights  # which a sample need not meet
        if watcher.saw(logits, wanted) or (plain and precise and not watcher.scored):
            sparse = getattr(logits_in(outputs), "ndim", 3) == 2
            return replace(unread, shift=shift, plain=plain, sparse=sparse)
    return replace(unread, binary=watcher.saw_ids_as_truth_values)


class _Watcher(TorchFunctionMode):
    """Records the logits and the labels of each cross-entropy, and has it computed in float32.

    CUDA's autocast would return a float32 loss that has the error of half precision.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scored: list[tuple[Tensor, Tensor]] = []  # (targets, classes) and (targets,)
        self.saw_ids_as_truth_values = False
        self.saw_class_weights = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _SOFTMAXES and args and args[0].element_size() < 4:
            args = (args[0].float(), *args[1:])
            if kwargs and kwargs.get("weight") is not None:
                kwargs["weight"] = kwargs["weight"].float()
        if func in (F.cross_entropy, F.nll_loss) and args[0].ndim == args[1].ndim + 1 >= 2:
            kept = args[1] != IGNORE_INDEX
            self.scored.append((args[0].movedim(1, -1)[kept], args[1][kept]))
            self.saw_class_weights |= kwargs.get("weight") is not None
        elif func is F.binary_cross_entropy_with_logits:
            self.saw_ids_as_truth_values |= bool((args[1] > 1).any())
        return func(*args, **kwargs or {})

    def saw(self, logits: Tensor, wanted: Tensor) -> bool:
        def centred(scores: Tensor) -> Tensor:  # log-probabilities then match their logits
            return scores.float() - scores.float().mean(1, keepdim=True)

        return any(
            labels.equal(wanted) and relative_error(centred(scores), centred(logits)) < 1e-3
            for scores, labels in self.scored
        )


def _sample_of(batch: Inputs, length: int | None) -> dict[str, Any]:
    """One short row like the batch's first, with a target at every other position."""
    ids = batch["input_ids"]
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape and mask[0].any():
        places = mask[0].nonzero()[:, 0]
    else:
        places = torch.arange(ids.shape[1], device=ids.device)
    places = places[torch.arange(length or ids.shape[1]) % len(places)]

    sample = {}
    for name, values in batch.items():
        if isinstance(values, Tensor) and values.shape[:2] == ids.shape:
            sample[name] = values[:1, places]
        elif name != "attention_mask":
            by_row = isinstance(values, Tensor) and values.shape[:1] == ids.shape[:1]
            sample[name] = values[:1] if by_row else values
    # A label of the batch's own, as an id could be out of range for a head with few classes.
    label = batch["labels"].max() if (batch["labels"] >= 0).any() else ids.max()
    sample["labels"] = torch.full_like(sample["input_ids"].long(), int(label))
    sample["labels"][:, ::2] = IGNORE_INDEX
    left_out = (PACKED, "position_ids", LOSS_WEIGHTS, COUNT, LABEL_PAD)
    return {name: sample[name] for name in sample if name not in left_out}
