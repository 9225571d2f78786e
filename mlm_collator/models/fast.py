"""`fast_model`, and how it takes the place of a model's `forward`."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn

from .. import private
from ..columns import PACKED
from .paths import Paths

Model = TypeVar("Model", bound=nn.Module)

_PATHS = "_fast_paths"  # the attribute under which a model holds them


def fast_model(model: Model) -> Model:
    """Make a model skip the work that its training loss does not need, in any loop or Trainer.

    Given `labels` in training mode, it then computes nothing at padding and no logits away from
    the targets, and returns the ordinary loss with `logits=None`. Without labels, or in evaluation
    mode, it returns the ordinary outputs. In every mode, packed rows are kept apart and
    `loss_weights` make the loss a weighted mean. Each saving is first tried on this model, and the
    logger `mlm_collator` says which are on.

    Args:
        model: A transformers model, by itself or inside `peft`, DDP or `torch.compile`.

    Returns:
        The same object, with the same weights under the same names.

    >>> from transformers import BertConfig, BertForMaskedLM
    >>> config = BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1)
    >>> model = fast_model(BertForMaskedLM(config))
    >>> ids, labels = torch.tensor([[5, 1, 7]]), torch.tensor([[-100, 6, -100]])
    >>> model(ids, labels=labels).logits is None
    True
    >>> model.eval()(ids, labels=labels).logits.shape
    torch.Size([1, 3, 50])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fast_model takes a torch model, got {type(model).__name__}.")
    paths_of(model).automatic = True
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any of DDP, FSDP, DeepSpeed, `torch.compile` and `peft`."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return unwrapped(inner.get_base_model()) if hasattr(inner, "get_base_model") else inner


def is_fast(model: nn.Module) -> bool:
    return _PATHS in vars(unwrapped(model))


def paths_of(model: nn.Module) -> Paths:
    """The model's fast paths, made if need be. By themselves they serve only a `Request`."""
    model = unwrapped(model)
    if _PATHS not in vars(model):
        paths, forward = Paths(model), _Forward(inspect.signature(model.forward))
        vars(model).update({_PATHS: paths, "forward": _Method(forward, model)})
        private.on_replication(model, _make_ordinary)
    return vars(model)[_PATHS]


class _Forward:
    """It has the model's own signature and `packed`, so that Trainer keeps those columns."""

    def __init__(self, original: inspect.Signature) -> None:
        kinds = inspect.Parameter
        parameters = {
            "self": kinds("self", kinds.POSITIONAL_ONLY),
            PACKED: kinds(PACKED, kinds.KEYWORD_ONLY, default=None),
            **{name: p.replace(annotation=p.empty) for name, p in original.parameters.items()},
        }
        self.__signature__ = inspect.Signature(sorted(parameters.values(), key=lambda p: p.kind))
        self.__name__ = "forward"

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        return getattr(model, _PATHS)(model, *args, **kwargs)


class _Method(partial[object]):
    """A bound method that can be pickled. Accelerate rebinds `__func__` to add autocast."""

    @property
    def __func__(self) -> object:
        return self.func


def _make_ordinary(replica: nn.Module) -> None:
    """`DataParallel`'s replicas run in threads, and would share one model and its hooks."""

    def forward(*args: Any, packed: object = None, **kwargs: Any) -> object:
        if packed is not None and torch.as_tensor(packed).any():
            raise ValueError(
                "Under DataParallel, fast_model cannot keep packed rows apart. Start a process for "
                "each GPU with accelerate launch, or use MLMTrainer."
            )
        return type(replica).forward(replica, *args, **kwargs)

    vars(replica)["forward"] = forward
