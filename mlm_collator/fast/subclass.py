"""The class of a fast model: a subclass of its own, with the same name and another `forward`.

So exporters, copies and Accelerate meet an ordinary method, and the model can be changed back.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from .for_trainer import SignatureWithColumns

FAST_FORWARD = "_fast_forward"  # the attribute that holds a model's `FastForward`


class FastModule:
    """Stands just ahead of a fast model's own class among its bases."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """The subclass cannot be imported by its name, so a copy or a pickle makes it again."""
        if FastModule not in type(self).__bases__:  # a further subclass, such as FSDP's
            return super().__reduce_ex__(protocol)
        _, own_class = type(self).__bases__
        return _blank_model, (own_class,), self.__getstate__()


def _blank_model(own_class: type) -> nn.Module:
    return object.__new__(fast_class(own_class))


@cache
def fast_class(own_class: type[nn.Module]) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> object:
        fast = getattr(self, FAST_FORWARD, None)
        if fast is None:  # as in a model that `type(fast_model)(config)` has made
            return own_forward(self)(*args, **kwargs)
        return fast(self, *args, **kwargs)

    # Not `functools.wraps`: to take its autocast off, Accelerate follows every `__wrapped__`.
    own_parameters = inspect.signature(own_class.forward).parameters.values()
    vars(forward)["__signature__"] = SignatureWithColumns(list(own_parameters))
    forward.__doc__ = own_class.forward.__doc__
    members = {
        "forward": forward,
        "__module__": own_class.__module__,
        "__qualname__": own_class.__qualname__,
        "__doc__": own_class.__doc__,
    }
    return type(own_class.__name__, (FastModule, own_class), members)


def own_forward(model: Any) -> Callable[..., object]:
    """The `forward` of the model's own class, bound to the model, whether or not it is fast."""
    if isinstance(model, FastModule):
        return super(FastModule, model).forward  # type: ignore[misc]
    return type(model).forward.__get__(model)
