"""What a user has done to a model: changed its parts, or added code of their own.

A saving is verified on one structure, so a new structure needs new checks. A user's code can do
anything at any step, which no check would show, so a saving that it could notice is turned off.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from .. import compat

_OURS = "mlm_collator."
# Layers from these libraries treat each position alike, or else fail the checks.
_LIBRARIES = (
    _OURS, "torch.", "transformers.", "accelerate.", "peft.", "deepspeed.", "bitsandbytes.",
    "kernels.", "liger_kernel.",
)  # fmt: skip
# Hooks from these modules gather weights, or only note what passes. Others, such as NEFTune's noise
# and quantization's observers, depend on the shape of what they see.
_HARMLESS_HOOKS = (
    _OURS, "torch.distributed.", "torch.nn.utils.", "torch.utils.", "accelerate.", "peft.",
    "deepspeed.", "transformers.modeling_utils.", "transformers.utils.",
)  # fmt: skip


class UserCode(NamedTuple):
    """Where a user's hooks, modules and functions run."""

    around: bool = False  # around the whole model, where they see its inputs and outputs
    forward: bool = False  # as the model's own `forward`
    head: bool = False  # between the encoder and the loss, or as the loss
    encoder: bool = False

    @property
    def sees_logits(self) -> bool:
        return self.around or self.forward or self.head

    def __or__(self, other: UserCode) -> UserCode:
        return UserCode(*map(max, self, other))


def modules_of(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()` with repeats, in a tenth of its time."""
    modules = [model]
    for module in modules:
        modules += compat.children(module)
    return modules


def structure(modules: list[nn.Module], forward: Callable[..., object]) -> list[object]:
    """Equal for two calls unless a module, a function or a flag of the config was replaced.

    It keeps no module alive. `forward` is the first module's own, which `fast_model` hides.
    """
    model, *parts = modules
    config = getattr(model, "config", None)
    return [
        id(getattr(forward, "__func__", forward)),
        [id(each) for each in _functions(model) if not _origin(each).startswith(_OURS)],
        getattr(model, "loss_type", None),
        getattr(config, compat.ATTENTION_NAME, None),
        [item for item in getattr(config, "__dict__", {}).items() if type(item[1]) is bool],
        *map(weakref.ref, parts),
        *[id(type(part).forward) for part in parts],
        *[id(each) for part in parts for each in filter(callable, vars(part).values())],
    ]


def user_functions(model: nn.Module, forward: Callable[..., object]) -> UserCode:
    """Modules and functions from no known library. They change only with the `structure`."""
    in_encoder, in_head = _halves(model)

    def any_in(modules: Iterable[nn.Module]) -> bool:
        return any(
            _is_users(each, _LIBRARIES)
            for module in modules
            for each in (type(module).forward, *_functions(module))
        )

    outermost = vars(model).get("forward")
    others = (each for each in _functions(model) if each not in (outermost, forward))
    return UserCode(
        around=outermost not in (None, forward) and _is_users(outermost, _LIBRARIES),
        forward=_is_users(forward, _LIBRARIES),
        head=any_in(in_head) or any(_is_users(each, _LIBRARIES) for each in others),
        encoder=any_in(in_encoder),
    )


def user_hooks(modules: list[nn.Module]) -> UserCode:
    """These come and go without a change of `structure`, so each call looks for them."""
    if _has_users_hook(compat.global_hooks()):
        return UserCode(around=True, encoder=True)
    if not (hooked := with_user_hooks(modules)):
        return UserCode()
    in_encoder, in_head = _halves(modules[0])
    return UserCode(
        around=modules[0] in hooked,
        head=not hooked.isdisjoint(in_head),
        encoder=not hooked.isdisjoint(in_encoder),
    )


def with_user_hooks(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {each for each in modules if any(own := compat.hooks(each)) and _has_users_hook(own)}


@contextmanager
def without_user_hooks(model: nn.Module) -> Iterator[None]:
    """They were written for the user's batches, and must not see a sample of ours."""
    tables = [table for module in model.modules() for table in compat.hooks(module)]
    with ExitStack() as stack:
        for table in (*compat.global_hooks(), *tables):
            for key, hook in table.items():
                if _is_users(hook, _HARMLESS_HOOKS):
                    stack.callback(table.__setitem__, key, hook)
                    table[key] = lambda *_: None
        yield


def _halves(model: nn.Module) -> tuple[set[nn.Module], set[nn.Module]]:
    """The encoder's modules and the head's. The encoder itself is in both, as it feeds the head."""
    encoder = getattr(model, "base_model", model)
    in_encoder = set(encoder.modules()) - {model}
    return in_encoder, set(model.modules()) - (in_encoder - {encoder}) - {model}


def _functions(module: nn.Module) -> Iterator[Callable[..., object]]:
    return filter(callable, vars(module).values())


def _has_users_hook(tables: Iterable[compat.Hooks]) -> bool:
    return any(_is_users(hook, _HARMLESS_HOOKS) for table in tables for hook in table.values())


def _is_users(function: Any, known: tuple[str, ...]) -> bool:
    """Whether it, or a function that it wraps, was written outside the `known` modules."""
    while function is not None:
        if not _origin(function).startswith(known):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def _origin(function: Any) -> str:
    """Its module and a dot. A function's `__module__` may have been copied from what it wraps."""
    while isinstance(function, partial):
        function = function.func
    if hasattr(function, "__globals__"):
        return f"{function.__globals__.get('__name__')}."
    return f"{getattr(function, '__module__', None) or type(function).__module__}."
