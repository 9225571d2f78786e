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

from ...calling import Forward, Inputs, forked_generators
from ...collators.guards import repadded
from ...columns import IGNORE_INDEX, LOSS_WEIGHTS, PACKED
from ..batch_layout import batch_to
from ..outputs import logits_at_targets, logits_in, loss_in, relative_error

COUNT = "num_items_in_batch"  # what Trainer calls the number of targets in a step
CLASS_LOSSES = (F.cross_entropy, F.nll_loss)
LOSSES = (
    *(*CLASS_LOSSES, F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.cosine_embedding_loss),
)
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
    gets_count: bool = False  # it also gets the batch's number of targets, if it takes one
    exists: bool = True
    shift: int | None = None  # the logits at i predict the label at i + shift; None if unknown
    plain: bool = False  # it is the mean cross-entropy of those logits, and nothing more
    sparse: bool = False  # given labels, the model returns logits at the targets only
    binary: bool = False  # it expects binary labels, so token ids make nonsense of it
    classes: int | None = None  # the size of the vocabulary that its logits are for
    has_second_head: bool = False  # it adds another of torch's losses to the tokens' cross-entropy
    token_factor: float = 1.0  # by which it then multiplies the tokens'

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
        refused = [name for name in ("labels", COUNT) if not self.takes(name)]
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
    """Run `forward` on a sample, whose first column must hold no target."""
    labels = sample["labels"]
    wanted = labels[labels != IGNORE_INDEX]
    count = {COUNT: labels.new_tensor(len(wanted))} if unread.gets_count else {}
    inputs = unread.accepted({**sample, **count})
    # A model may draw, as ELECTRA does. A second call below must draw the same.
    with forked_generators(labels.device), _Watcher(wanted) as watcher:
        outputs = forward(**inputs)
    loss, any_logits = loss_in(outputs), logits_in(outputs)
    unread = replace(unread, classes=None if any_logits is None else any_logits.shape[-1])
    if loss is None:
        return replace(unread, exists=False, shift=0)

    if watcher.token_logits and watcher.saw_another_loss:
        # How much the loss grows when the tokens' cross-entropy doubles tells that one's factor.
        with _Watcher(wanted, token_scale=2):
            doubled: Any = loss_in(forward(**inputs))
        token_logits = watcher.token_logits[0]
        factor = float((doubled - loss).mean() / F.cross_entropy(token_logits.float(), wanted))
        classes, factor = token_logits.shape[1], round(factor, 4)
        unread = replace(unread, classes=classes, has_second_head=True, token_factor=factor)

    for shift in (0, 1):
        logits = logits_at_targets(outputs, labels, shift)
        if logits is None or wanted.max() >= logits.shape[1]:
            continue
        mean = F.cross_entropy(logits.float(), wanted)
        precise = loss.element_size() >= 4
        slack = 1e-5 if precise else 2 * torch.finfo(loss.dtype).eps
        is_equal = math.isclose(float(loss.mean()), float(mean), rel_tol=slack)
        plain = is_equal and not watcher.saw_class_weights  # which a sample need not meet
        if watcher.saw(logits) or (plain and precise and not watcher.saw_a_class_loss):
            sparse = getattr(logits_in(outputs), "ndim", 3) == 2
            return replace(unread, shift=shift, plain=plain, sparse=sparse)
    return replace(unread, binary=watcher.saw_ids_as_truth_values)


class _Watcher(TorchFunctionMode):
    """Records the logits and the labels of each cross-entropy, and has it computed in float32.

    CUDA's autocast would return a float32 loss that has the error of half precision.
    """

    def __init__(self, wanted: Tensor, token_scale: float = 1) -> None:
        super().__init__()
        self._wanted, self._token_scale = wanted, token_scale
        self.token_logits: list[Tensor] = []  # (targets, classes), wherever `wanted` were scored
        self.saw_a_class_loss = False
        self.saw_another_loss = False
        self.saw_ids_as_truth_values = False
        self.saw_class_weights = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _SOFTMAXES and args and args[0].element_size() < 4:
            args = (args[0].float(), *args[1:])
            if kwargs and kwargs.get("weight") is not None:
                kwargs["weight"] = kwargs["weight"].float()
        if func in CLASS_LOSSES and args[0].ndim == args[1].ndim + 1 >= 2:
            kept = args[1] != IGNORE_INDEX
            self.saw_a_class_loss = True
            self.saw_class_weights |= kwargs.get("weight") is not None
            if args[1][kept].equal(self._wanted):
                self.token_logits.append(args[0].movedim(1, -1)[kept])
                return func(*args, **kwargs) * self._token_scale
        self.saw_another_loss |= func in LOSSES
        if func is F.binary_cross_entropy_with_logits:
            self.saw_ids_as_truth_values |= bool((args[1] > 1).any())
        return func(*args, **kwargs or {})

    def saw(self, logits: Tensor) -> bool:
        def centred(scores: Tensor) -> Tensor:  # log-probabilities then match their logits
            return scores.float() - scores.float().mean(1, keepdim=True)

        errors = (relative_error(centred(each), centred(logits)) for each in self.token_logits)
        return any(error < 1e-3 for error in errors)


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
    left_out = (PACKED, "position_ids", LOSS_WEIGHTS, COUNT)
    return {name: sample[name] for name in sample if name not in left_out}
