"""`fast_model`, and how a model is made fast and changed back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from accelerate.utils import extract_model_from_parallel
from torch import nn

from .. import compat
from .for_trainer import accepts_loss_kwargs
from .forward import FastForward
from .loss.detection import OwnLoss
from .subclass import FAST_FORWARD, FastModule, fast_class

Model = TypeVar("Model", bound=nn.Module)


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

    >>> import torch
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
    fast.automatic = True
    fast.keep_logits = keep_logits
    takes_count = OwnLoss.of_signature(inner, fast.ordinary(inner)).takes_any_keyword
    plain_model_does = getattr(type(inner), "accepts_loss_kwargs", takes_count)
    vars(inner).setdefault("accepts_loss_kwargs", accepts_loss_kwargs(plain_model_does))
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any of DDP, FSDP, DeepSpeed, `torch.compile` and `peft`."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return unwrapped(inner.get_base_model()) if hasattr(inner, "get_base_model") else inner


def installed(model: nn.Module) -> FastForward | None:
    return vars(model).get(FAST_FORWARD) if isinstance(model, FastModule) else None


def install(model: nn.Module) -> FastForward:
    """An unwrapped model's fast forward pass, made if need be. It waits for a `Request`."""
    if (fast := installed(model)) is not None:
        return fast
    with compat.beneath_autocast(model):
        replacement = vars(model).pop("forward", None)  # which would hide that of the new class
        if not isinstance(model, FastModule):
            own_class: type = type(model)
            model.__class__ = fast_class(own_class)
        fast = vars(model)[FAST_FORWARD] = FastForward(model, replacement)
    return fast


class TemporaryInstall:
    """Makes a model fast for a while, any number of times, and leaves nothing of ours on it.

    Accelerate prepares a model only once, and its autocast then wraps our `forward`. So that comes
    off with the rest, and goes back on the next time.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._preparation: dict[str, object] = {}  # what Accelerate added the last time

    @contextmanager
    def active(self) -> Iterator[None]:
        model, attributes = self._model, vars(self._model)
        if installed(model) is not None:
            yield
            return
        own_class = type(model)
        own = {name: attributes[name] for name in compat.PREPARATION if name in attributes}
        fast = install(model)
        attributes.update(self._preparation)
        try:
            yield
        finally:
            if not fast.automatic:  # or else the user has called `fast_model` meanwhile
                self._uninstall(fast, own_class)
                attributes.update(own)

    def _uninstall(self, fast: FastForward, own_class: type[nn.Module]) -> None:
        attributes = vars(self._model)
        present = [name for name in compat.PREPARATION if name in attributes]
        self._preparation = {name: attributes.pop(name) for name in present}
        del attributes[FAST_FORWARD]
        if fast.hooks is not None:
            fast.hooks.detach()
        # FSDP 2 derives a class of its own from ours, whose `forward` now only passes calls on.
        if FastModule in type(self._model).__bases__:
            self._model.__class__ = own_class
