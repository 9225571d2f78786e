"""`fast_model`, and how it takes the place of a model's `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn

from .. import compat
from ..columns import COLLATOR_COLUMNS, LOSS_WEIGHTS, PACKED
from .forward import FastForward
from .loss import BatchLoss
from .loss_detection import COUNT, OwnLoss
from .outputs import with_loss

Model = TypeVar("Model", bound=nn.Module)

_ATTRIBUTE = "_fast_forward"


def fast_model(model: Model, *, keep_logits: bool = False) -> Model:
    """Make a model read every batch of our collators rightly, and skip the work that it can.

    Given `labels` in training mode, it computes nothing at padding and no logits away from the
    targets, and returns the ordinary loss with `logits=None`. Without labels, or in evaluation
    mode, it returns the ordinary outputs. In every mode, packed rows are kept apart, `loss_weights`
    make the loss a weighted mean, and Trainer's `num_items_in_batch` makes it the batch's share of
    the step. Each saving is first verified on this model, and the logger `mlm_collator` says which
    are on.

    Args:
        model: A transformers model, by itself or inside `peft`, DDP or `torch.compile`.
        keep_logits: Return all outputs from every call, and skip only the padding. The outputs at
            the padding then hold arbitrary values, so mask them.

    Returns:
        The same object, with the same weights under the same names.

    >>> from transformers import BertConfig, BertForMaskedLM
    >>> config = BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1)
    >>> model = fast_model(BertForMaskedLM(config))
    >>> ids, labels = torch.tensor([[5, 1, 7]]), torch.tensor([[-100, 6, -100]])
    >>> model(ids, labels=labels).logits is None
    True
    >>> fast_model(model, keep_logits=True)(ids, labels=labels).logits.shape
    torch.Size([1, 3, 50])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fast_model takes a torch model, got {type(model).__name__}.")
    inner = unwrapped(model)
    fast = install(inner)
    fast.automatic, fast.keep_logits = True, keep_logits
    takes_count = OwnLoss.of_signature(inner, fast.ordinary(inner)).takes_any_keyword
    wants_count = compat.WantsStepCount(getattr(type(inner), "accepts_loss_kwargs", takes_count))
    vars(inner).setdefault("accepts_loss_kwargs", wants_count)
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any of DDP, FSDP, DeepSpeed, `torch.compile` and `peft`."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return unwrapped(inner.get_base_model()) if hasattr(inner, "get_base_model") else inner


def installed(model: nn.Module) -> FastForward | None:
    return vars(model).get(_ATTRIBUTE)


def install(model: nn.Module) -> FastForward:
    """An unwrapped model's fast forward pass, made if need be. It waits for a `Request`."""
    if _ATTRIBUTE not in vars(model):
        fast, forward = FastForward(model), _Forward(inspect.signature(model.forward))
        vars(model).update({_ATTRIBUTE: fast, "forward": _Method(forward, model)})
        compat.on_replication(model, _make_ordinary)
    return vars(model)[_ATTRIBUTE]


@contextmanager
def temporarily_installed(model: nn.Module) -> Iterator[None]:
    """Afterwards a model that was not fast has no hook or attribute of ours."""
    with ExitStack() as stack:
        if installed(model) is None:
            before = dict(vars(model))
            fast = install(model)
            for name in vars(model).keys() - before.keys():
                stack.callback(vars(model).pop, name)
            if "forward" in before:
                stack.callback(vars(model).update, forward=before["forward"])
            if fast.hooks is not None:
                stack.callback(fast.hooks.detach)
        yield


class _Forward:
    """Its signature adds the collators' columns to the model's own, so that Trainer keeps them."""

    def __init__(self, original: inspect.Signature) -> None:
        own = [each.replace(annotation=each.empty) for each in original.parameters.values()]
        self._own, self.__name__ = {each.name: each for each in own}, "forward"

    @property
    def __signature__(self) -> inspect.Signature:
        collator = getattr(compat.calling_trainer(), "data_collator", None)
        is_stock = type(collator).__module__.startswith("transformers.")  # and could not pad them
        kinds = inspect.Parameter
        added = [
            name for name in ([PACKED] if is_stock else COLLATOR_COLUMNS) if name not in self._own
        ]
        parameters = [
            kinds("self", kinds.POSITIONAL_ONLY),
            *self._own.values(),
            *(kinds(name, kinds.KEYWORD_ONLY, default=None) for name in added),
        ]
        return inspect.Signature(sorted(parameters, key=lambda p: p.kind))

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        return getattr(model, _ATTRIBUTE)(model, *args, **kwargs)


class _Method(partial[object]):
    """A bound method that can be pickled. Accelerate rebinds `__func__` to add autocast."""

    @property
    def __func__(self) -> object:
        return self.func


def _make_ordinary(replica: nn.Module) -> None:
    """`DataParallel`'s replicas run in threads, and would share one model and its hooks."""
    ordinary = partial(type(replica).forward, replica)
    own = OwnLoss.of_signature(replica, ordinary)

    def forward(*args: Any, **kwargs: Any) -> object:
        packed = torch.as_tensor(kwargs.pop(PACKED, False)).any()
        if packed or (LOSS_WEIGHTS in kwargs and not own.takes_weights):
            raise ValueError(
                f"Under DataParallel, fast_model cannot take packed rows or {LOSS_WEIGHTS}. Start "
                "a process for each GPU with accelerate launch, or use MLMTrainer."
            )
        if kwargs.get(COUNT) is None or kwargs.get("labels") is None:
            return ordinary(*args, **own.accepted(kwargs))
        batch_loss = BatchLoss(own, kwargs)
        outputs = ordinary(*args, **batch_loss.inputs())
        loss = batch_loss.of(outputs)
        return outputs if loss is None else with_loss(outputs, loss)

    vars(replica)["forward"] = forward
