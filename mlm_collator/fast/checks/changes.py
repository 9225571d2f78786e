"""What a user has done to a model: changed its parts, or added code of their own.

A saving is verified on one structure, so a new structure needs new checks. A user's code can do
anything at any step, which no check would show, so a saving that it could notice is turned off.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from transformers import GenerationConfig

from ... import compat
from ..subclass import own_forward

_OURS = "mlm_collator."
# Code from these libraries is not the user's, except for torch's layers that are not listed below.
_LIBRARIES = (
    _OURS, "torch.", "transformers.", "accelerate.", "peft.", "deepspeed.", "bitsandbytes.",
    "kernels.", "liger_kernel.",
)  # fmt: skip
# These treat each position by itself, or only hold other layers. Another of torch's layers, such as
# a convolution, may mix the positions of a flat row, and may do so only in training.
_POSITIONWISE_FORWARDS = {
    kind.forward
    for kind in (
        nn.Module, nn.Sequential, nn.Identity, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm,
        nn.Dropout, nn.AlphaDropout, nn.ELU, nn.GELU, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU,
        nn.Mish, nn.ReLU, nn.SELU, nn.SiLU, nn.Sigmoid, nn.Softplus, nn.Tanh,
        nn.CrossEntropyLoss,  # as DistilBERT holds one
    )
}  # fmt: skip
# Torch's modules from here shard, recompute or compile other layers, or compute a weight.
_TORCH_WRAPPERS = ("torch.distributed.", "torch.nn.utils.", "torch._dynamo.")
# Hooks from these modules gather weights, or only note what passes. Others, such as NEFTune's noise
# and quantization's observers, depend on the shape of what they see.
_HARMLESS_HOOKS = (
    _OURS, "torch.distributed.", "torch.nn.utils.", "torch.utils.", "accelerate.", "peft.",
    "deepspeed.", "transformers.modeling_utils.", "transformers.utils.",
)  # fmt: skip

# Attributes that change by themselves, or on one rank alone, as when a model is saved.
_GENERATION_SETTINGS = vars(GenerationConfig()).keys() - {"output_hidden_states"}
_NO_SETTINGS = {
    *("training", "max_seq_len_cached", "seq_len", "pooling_mult", "problem_type"),
    "reference_compile",  # ModernBERT sets it at its first call, in transformers 4
    *("dtype", "name_or_path", "transformers_version", *_GENERATION_SETTINGS),
}
_SETTING_TYPES = {bool, int, float, str}


class UserCode(NamedTuple):
    """Where a user's hooks, modules and functions run."""

    around: bool = False  # around the whole model, where they see its inputs and outputs
    forward: bool = False  # as the model's own `forward`
    head: bool = False  # between the encoder and the loss, or as the loss
    encoder: bool = False

    @property
    def sees_logits(self) -> bool:
        return self.around or self.forward or self.head

    @property
    def sees_padding(self) -> bool:
        """Whether it may read outputs at the padding. `keep_logits` speaks only for `forward`."""
        return self.around or self.head

    def __or__(self, other: UserCode) -> UserCode:
        return UserCode(*map(max, self, other))


def modules_of(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()` with repeats, in a tenth of its time."""
    modules = [model]
    for module in modules:
        modules += compat.children(module)
    return modules


def recomputes_layers(model: nn.Module) -> bool:
    """Whether the backward pass may call layers again, as under gradient checkpointing."""
    attributes = map(vars, modules_of(model))
    return any(each.get("gradient_checkpointing") or "checkpoint_fn" in each for each in attributes)


class Structure(NamedTuple):
    """Equal for two calls unless a part of the model was replaced. It keeps no module alive."""

    modules: list[weakref.ref[nn.Module]]
    functions: list[int]  # by their ids
    settings: list[object]  # flags, numbers and names

    @classmethod
    def of(cls, modules: list[nn.Module], forward: object = None) -> Structure:
        """`forward` is the first module's own, which `fast_model` hides."""
        model, *parts = modules
        functions = [
            getattr(forward, "__func__", forward),
            *(each for each in model_functions(model) if not _origin(each).startswith(_OURS)),
            *(type(each) for each in modules),
            *(type(part).forward for part in parts),
            *(each for part in parts for each in _attribute_functions(part)),
        ]
        config = getattr(model, "config", None)
        owners = [each for each in modules if type(each).__module__.startswith("transformers.")]
        text_config = getattr(config, "text_config", None)
        settings = [
            value
            for owner in (config, text_config, *owners)
            for name, value in getattr(owner, "__dict__", {}).items()
            if type(value) in _SETTING_TYPES and name[0] != "_" and name not in _NO_SETTINGS
        ]
        named = [
            getattr(config, name, None) for name in (compat.ATTENTION_NAME, "output_attentions")
        ]
        losses = [_loss_settings(part) for part in parts if isinstance(part, nn.CrossEntropyLoss)]
        return cls([*map(weakref.ref, parts)], [*map(id, functions)], [*settings, *named, *losses])


def user_functions(model: nn.Module, forward: Callable[..., object]) -> UserCode:
    """Modules and functions from no known library. They change only with the `Structure`."""
    in_encoder, in_head = _encoder_and_head(model)

    def any_users(functions: Iterable[object]) -> bool:
        return any(_is_users(each, _LIBRARIES) for each in functions)

    def any_in(modules: Iterable[nn.Module]) -> bool:
        return any(
            _is_unlisted_torch_layer(each)
            or _is_users_loss(each)
            or any_users([type(each).forward, *_overrides(each), *_attribute_functions(each)])
            for each in modules
        )

    outermost = vars(model).get("forward", type(model).forward)
    own = (forward, getattr(own_forward(model), "__func__", None))
    forwards = (outermost, type(model).forward, *own)
    others = [
        each for each in (*model_functions(model), *_overrides(model)) if each not in forwards
    ]
    return UserCode(
        around=outermost not in own and any_users([outermost]),
        forward=any_users([forward]),
        head=any_in(in_head) or any_users(others),
        encoder=any_in(in_encoder),
    )


def user_hooks(modules: list[nn.Module]) -> UserCode:
    """These come and go without a change of `Structure`, so each call looks for them."""
    if _has_users_hook(compat.global_hooks()):
        return UserCode(around=True, encoder=True)
    if not (hooked := with_user_hooks(modules)):
        return UserCode()
    in_encoder, in_head = _encoder_and_head(modules[0])
    return UserCode(
        around=modules[0] in hooked,
        head=not hooked.isdisjoint(in_head),
        encoder=not hooked.isdisjoint(in_encoder),
    )


def with_user_hooks(modules: Iterable[nn.Module]) -> set[nn.Module]:
    tables = ((module, compat.hooks(module)) for module in modules)
    return {module for module, hooks in tables if any(hooks) and _has_users_hook(hooks)}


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


def outside_the_encoder(model: nn.Module) -> list[nn.Module]:
    in_encoder, _ = _encoder_and_head(model)
    return [module for module in modules_of(model) if module not in in_encoder]


def _encoder_and_head(model: nn.Module) -> tuple[set[nn.Module], set[nn.Module]]:
    """The modules of each. The encoder itself is in both, as its outputs feed the head."""
    encoder, parts = getattr(model, "base_model", model), set(model.modules()) - {model}
    in_encoder = parts & set(encoder.modules())
    return in_encoder, {each for each in parts if each is encoder or each not in in_encoder}


def _is_unlisted_torch_layer(module: nn.Module) -> bool:
    forward = type(module).forward
    origin = _origin(forward)
    is_torch_layer = origin.startswith("torch.") and not origin.startswith(_TORCH_WRAPPERS)
    return is_torch_layer and forward not in _POSITIONWISE_FORWARDS


def _is_users_loss(module: nn.Module) -> bool:
    """Torch's loss with any setting changed, such as class weights or another `ignore_index`."""
    if not isinstance(module, nn.CrossEntropyLoss):
        return False
    return _loss_settings(module) != _loss_settings(nn.CrossEntropyLoss())


def _loss_settings(loss: nn.CrossEntropyLoss) -> tuple[object, ...]:
    return loss.weight is None, loss.ignore_index, loss.reduction, loss.label_smoothing


def _attribute_functions(module: nn.Module) -> list[object]:
    return [each for each in vars(module).values() if callable(each) and not _is_hub_kernel(each)]


def has_hub_kernels(model: nn.Module) -> bool:
    return any(_is_hub_kernel(vars(module).get("forward")) for module in model.modules())


def _is_hub_kernel(function: object) -> bool:
    """Such a kernel computes what its layer does, and comes and goes with the model's mode."""
    loaded_kernels = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)
    packages = tuple(f"{kernel.module.__name__}." for kernel in loaded_kernels())
    return _origin(function).startswith(packages)


def model_functions(model: nn.Module) -> list[object]:
    """Those that the model holds, or looks up by name."""
    losses = filter(None, [compat.registered_loss(model)])
    return [*_attribute_functions(model), *losses, *_global_functions(model)]


def _global_functions(model: nn.Module) -> list[object]:
    """What a transformers `forward` takes from its file, where a user may replace the loss."""
    forward = inspect.unwrap(own_forward(model))
    if not _origin(forward).startswith("transformers."):
        return []
    values = (forward.__globals__.get(name) for name in forward.__code__.co_names)
    return [value for value in values if callable(value) and not _is_pythons_own(value)]


def _is_pythons_own(function: object) -> bool:
    return _origin(function).partition(".")[0] in sys.stdlib_module_names


def _overrides(module: nn.Module) -> Iterator[object]:
    """The methods and properties with which a user's subclass replaces those of a library."""
    for kind in type(module).__mro__:
        if not f"{kind.__module__}.".startswith((*_LIBRARIES, "builtins.")):
            for name, value in vars(kind).items():
                function = getattr(value, "fget", getattr(value, "__func__", value))
                if callable(function) and name != "__init__" and hasattr(kind.__base__, name):
                    yield function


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
