"""Hooks that take a model's own forward pass past the padding and the positions with no target.

The model's code still runs and its weights keep their names, so wrappers and checkpoints notice
nothing. No `forward` has room for our arguments, so the hooks read them from an attribute.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .layout import Layout, bucket, sent
from .probing import Forward, Inputs
from .unpadding import FlatRow


@dataclass
class Route:
    """The shortcuts of one call."""

    row: FlatRow | None = None  # the encoder works on this
    kept: Tensor | None = None  # the head gets only these of the encoder's flat outputs
    narrows: bool = False  # and so does what follows the last layer's attention
    stops_early: bool = False  # the output layer gets nothing, and so returns just its bias
    # What the output layer would have had, and the type in which it computes:
    hidden: Tensor | None = None
    dtype: torch.dtype | None = None

    @classmethod
    def to_targets(
        cls,
        layout: Layout,
        row: FlatRow | None,
        shift: int,
        device: torch.device,
        *,
        bucketed: bool = False,
    ) -> Route:
        """The head gets the targets in order, and then spare positions: it needs at least one."""
        kept = layout.scored(shift) - shift
        kept = kept if row is None else row.host_places[kept]
        slots = max(bucket(len(kept)) if bucketed else len(kept), 1)
        return cls(row, sent(np.pad(kept, (0, slots - len(kept))), device))


class Shortcuts:
    """It holds no module, so that copying a part of the model does not copy the rest."""

    def __init__(self, encoder: nn.Module) -> None:
        self._route: Route | None = None
        self._names = list(inspect.signature(encoder.forward).parameters)
        encoder.register_forward_pre_hook(self._enter, with_kwargs=True)
        encoder.register_forward_hook(self._leave)
        if getattr(encoder, "pooler", None) is not None and hasattr(encoder, "encoder"):
            encoder.get_submodule("encoder").register_forward_hook(self._before_pooler)
        blocks = [each for name, each in encoder.named_modules() if name.endswith(".attention")]
        if blocks:
            blocks[-1].register_forward_hook(_narrow, with_kwargs=True)

    def watch(self, output_layer: nn.Module) -> None:
        output_layer.register_forward_pre_hook(self._take_hidden)
        output_layer.register_forward_hook(self._give_bias)

    @torch.compiler.disable(recursive=False)  # a compiler starts its graphs within `forward`
    def run(self, forward: Forward, inputs: Inputs, route: Route) -> object:
        self._route = route
        try:
            return forward(**inputs)
        finally:
            self._route = None

    def _enter(self, encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        route = self._route
        if route is None:
            return None
        if route.narrows:  # an argument, unlike the route, is there when checkpointing recomputes
            kwargs = {**kwargs, "kept": route.kept}
        if route.row is None:
            return args, kwargs
        return (), route.row.inputs_for(encoder, by_name(self._names, args, kwargs))

    def _before_pooler(self, layers: nn.Module, args: object, outputs: Any) -> Any:
        if self._route is None or self._route.row is None or self._route.kept is not None:
            return None
        return _restored(outputs, self._route.row)

    def _leave(self, encoder: nn.Module, args: object, outputs: Any) -> Any:
        route = self._route
        if route is None or (route.kept is None and route.row is None):
            return None
        if route.kept is None:
            return _restored(outputs, route.row)
        if route.narrows:
            return None
        kept = _select(outputs[0], route.kept)
        if isinstance(outputs, tuple):
            return (kept, *outputs[1:])
        return type(outputs)(**{**outputs, next(iter(outputs)): kept})

    def _take_hidden(self, layer: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        if self._route is None or not self._route.stops_early:
            return None
        self._route.hidden = args[0]
        return (args[0][..., :0, :],)

    def _give_bias(self, layer: nn.Linear, args: object, nothing: Tensor) -> Tensor | None:
        """The model may yet add a bias of its own to this, as ESM does."""
        if self._route is None or not self._route.stops_early:
            return None
        self._route.dtype = nothing.dtype
        bias = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
        return bias[None, None]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: Inputs) -> dict[str, Any]:
    """A call's arguments, without `dict(zip(...))` or `|`, which torch 2.6 cannot compile."""
    return {**{names[i]: value for i, value in enumerate(args[: len(names)])}, **kwargs}


def _select(hidden: Tensor, kept: Tensor) -> Tensor:
    return hidden.flatten(0, -2).index_select(0, kept)[None]


def _narrow(attention: nn.Module, args: object, kwargs: dict[str, Any], outputs: Any) -> Any:
    if kwargs.get("kept") is None:
        return None
    if isinstance(outputs, Tensor):
        return _select(outputs, kwargs["kept"])
    return (_select(outputs[0], kwargs["kept"]), *outputs[1:])


def _restored(outputs: Any, row: Any) -> Any:
    if isinstance(outputs, Mapping):
        return type(outputs)(**{name: _restored(part, row) for name, part in outputs.items()})
    if isinstance(outputs, tuple):
        return tuple(_restored(part, row) for part in outputs)
    return row.restore(outputs) if row.is_flat(outputs) else outputs
