"""Dry runs: calling a model on a sample, with no effect on it or on any random generator."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from ... import compat
from ...calling import evaluation_mode, forked_generators
from ..attention.own_flash import has_own_flash
from .changes import Structure, without_user_hooks
from .indices import IndicesTriedOnCPU

DRY_RUNS: list[nn.Module] = []  # the models that are in one right now

_DORMANT = 1e-3  # well below a usual start, which has a deviation of 0.02
_NOISE = 0.1


class Mismatch(Exception):
    """A saving does not give the ordinary result. The message says how it differs."""


def failure_of(check: Callable[[], object]) -> str | None:
    """Run a check, and return why it failed, or None. A model may raise any exception."""
    try:
        check()
    except Mismatch as mismatch:
        return str(mismatch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"the model raises {type(error).__name__}: {' '.join(str(error).split()):.100}"
    return None


def unchanged(modules: Callable[[], list[nn.Module]]) -> Callable[[], None]:
    """A check that these modules are as they are now.

    BigBird swaps its attention when an input is short. What a sample then shows is about another
    model than the one that will train.
    """
    before = Structure.of(modules())

    def check() -> None:
        if Structure.of(modules()) != before:
            raise Mismatch("it changes itself when it is given a short sample")

    return check


@contextmanager
def dry_run(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Turn off dropout, gradients, autocast and user's hooks; then restore model and RNGs.

    Whatever the model is given within this, the device still works afterwards.
    """
    with ExitStack() as stack:
        DRY_RUNS.append(model)
        stack.callback(DRY_RUNS.pop)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(forked_generators(device))
        stack.enter_context(without_user_hooks(model))
        # Up to torch 2.10, an autocast within would leave weights with no gradient in its cache.
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.no_grad())
        if not _needs_autocast(model):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        for module in model.modules():
            stack.callback(_restorer(module))
        stack.enter_context(evaluation_mode(model))
        model.training = True  # for a term that the loss has only in training
        if device.type != "cpu":
            stack.enter_context(IndicesTriedOnCPU())
        yield


def _needs_autocast(model: nn.Module) -> bool:
    """Flash attention refuses float32, and transformers casts for it only under autocast."""
    return has_own_flash(model) and next(model.parameters()).dtype == torch.float32


@contextmanager
def without_dormant_weights(model: nn.Module) -> Iterator[None]:
    """Fill the weights that are near zero with noise, and afterwards put them back.

    A layer that starts at zero adds nothing yet, so no check would see what it will do.
    """
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for weight in filter(_is_dormant, model.parameters()):
            values = weight.data  # a change through this leaves the graphs of earlier calls valid
            stack.callback(values.copy_, values.clone())
            values.copy_(_NOISE * torch.randn(values.shape, generator=generator))
        yield


def _is_dormant(weight: torch.Tensor) -> bool:
    is_whole = type(weight) is nn.Parameter and not compat.is_flattened_by_fsdp(weight)
    if not is_whole or weight.is_meta or weight.is_inference() or not weight.numel():
        return False
    return weight.is_floating_point() and bool(weight.detach().abs().max() < _DORMANT)


def _restorer(module: nn.Module) -> Callable[[], None]:
    """Return a function that restores a module to its present state.

    Some modules adapt to their first input: BigBird swaps its attention for good when that is
    short.
    """
    if type(module).__module__.startswith("torch."):  # such as FSDP's, whose state must move on
        return lambda: None
    owners = [module, *filter(None, [vars(module).get("config")])]
    attributes = [(vars(each), dict(vars(each))) for each in owners if hasattr(each, "__dict__")]
    children = dict(module.named_children())
    buffers = {name: (each, each.clone()) for name, each in module.named_buffers(recurse=False)}

    def restore() -> None:
        for live, saved in attributes:
            live.update(saved)
        for name, child in children.items():
            if getattr(module, name) is not child:
                setattr(module, name, child)
        for name, (buffer, values) in buffers.items():
            setattr(module, name, buffer if buffer.equal(values) else buffer.copy_(values))

    return restore
