"""Forward hooks that unpad the encoder's inputs, and select the targets before the head.

The model's code still runs and its weights keep their names, so wrappers and checkpoints notice
nothing. No `forward` has room for our arguments, so a hook reads them from an attribute that its
module has during a call. The hooks hold no state, so a module may be copied, moved or shared.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import compat
from ..calling import Forward, Inputs
from ..columns import IGNORE_INDEX
from .attention import dispatch
from .batch_layout import BatchLayout, bucket, from_host
from .unpadding import UnpaddedRow

Hook = Callable[..., Any]
_PLAN, _PARAMETERS = "_fast_plan", "_fast_parameters"  # attributes of the hooked modules


@dataclass
class HookPlan:
    """What the hooks do in one call.

    Take a batch of shape (2, 4) with 4 and 2 real tokens, and a target at the second of each. `row`
    makes the encoder's input (1, 6), and its output (1, 6, width). `kept` is [1, 5], so the head
    gets (1, 2, width). With `stops_early`, the loss takes those two states from `hidden`.
    """

    row: UnpaddedRow | None = None  # the encoder works on this
    kept: Tensor | None = None  # the head gets only these of the encoder's flat outputs
    pools: bool = False  # the encoder pools its padded outputs first, and `kept` counts in those
    narrows: bool = False  # what follows the last layer's attention gets only the `kept` too
    last_attention: nn.Module | None = None
    stops_early: bool = False  # the output layer gets nothing, and so returns just its bias
    # What the output layer would have had, and the dtype in which it computes:
    hidden: Tensor | None = None
    dtype: torch.dtype | None = None

    @classmethod
    def to_targets(
        cls,
        layout: BatchLayout,
        row: UnpaddedRow | None,
        shift: int,
        device: torch.device,
        *,
        bucketed: bool = False,
    ) -> HookPlan:
        """The head gets the targets in order, and then spare positions: it needs at least one."""
        kept = layout.scored(shift) - shift
        kept = kept if row is None else row.host_places[kept]
        slots = max(bucket(len(kept)) if bucketed else len(kept), 1)
        return cls(row, from_host(np.pad(kept, (0, slots - len(kept))), device))

    @classmethod
    def to_targets_after_pooler(
        cls, layout: BatchLayout, row: UnpaddedRow | None, device: torch.device, *, bucketed: bool
    ) -> HookPlan:
        """For a model whose second head reads the pooler."""
        return cls(row, cls.to_targets(layout, None, 0, device, bucketed=bucketed).kept, pools=True)

    def labels_at_targets(self, labels: Tensor, targets: int) -> Tensor:
        """(1, kept): the labels that go with the logits of such a model."""
        kept = labels.flatten()[self.kept]
        kept[targets:] = IGNORE_INDEX
        return kept[None]


class SavingHooks:
    """Keeps the hooks on a model's current parts.

    They stay between calls, as gradient checkpointing calls layers again in the backward pass, and
    a compiler does not notice a new hook.
    """

    def __init__(self) -> None:
        self._structure: object = None  # for which the hooks were attached
        self._hooked: list[nn.Module] = []
        self._last_attention: nn.Module | None = None
        self._handles: list[RemovableHandle] = []
        self._routed: list[nn.Module] | None = None

    def __reduce__(self) -> tuple[type[SavingHooks], tuple[()]]:
        return SavingHooks, ()  # a copy attaches anew

    def attach(self, model: Any, structure: object) -> None:
        if structure is self._structure:
            return
        self._structure, self._routed, self._hooked = structure, None, []
        encoder, output_layer = model.base_model, model.get_output_embeddings()
        self._hook(encoder, _enter_encoder, _leave_encoder)
        if getattr(encoder, "pooler", None) is not None and hasattr(encoder, "encoder"):
            self._hook(encoder.encoder, None, _before_pooler)
        blocks = [each for name, each in encoder.named_modules() if name.endswith(".attention")]
        self._last_attention = blocks[-1] if blocks else None
        if blocks:
            self._hook(blocks[-1], None, _narrow)
        if type(output_layer) is nn.Linear:
            # `quantize_dynamic` copies a layer's hooks, and then gives them no keyword arguments.
            self._hook(output_layer, _take_hidden, _give_bias, with_kwargs=False)
        vars(encoder)[_PARAMETERS] = list(inspect.signature(encoder.forward).parameters)

    def _hook(
        self, module: nn.Module, before: Hook | None, after: Hook, *, with_kwargs: bool = True
    ) -> None:
        self._hooked.append(module)
        vars(module)[_PLAN] = None
        if _has_hook(module, after):
            return
        self._handles.append(module.register_forward_hook(after, with_kwargs=with_kwargs))
        if before is not None:
            self._handles.append(module.register_forward_pre_hook(before, with_kwargs=with_kwargs))

    def route_attention(self, model: Any) -> None:
        if self._routed is None:
            self._routed = dispatch.route(model.base_model)

    def detach(self) -> None:
        """Take off what this object put on. Another model that shares the modules keeps its own."""
        for handle in self._handles:
            handle.remove()
        dispatch.unroute(self._routed or [])
        for module in self._hooked:
            if not any(_has_hook(module, hook) for hook in _OWN_HOOKS):
                for name in (_PLAN, _PARAMETERS):
                    vars(module).pop(name, None)

    @torch.compiler.disable(recursive=False)  # a compiler starts its graphs within `forward`
    def run(self, forward: Forward, inputs: Inputs, plan: HookPlan) -> object:
        plan.last_attention = self._last_attention
        for module in self._hooked:
            vars(module)[_PLAN] = plan
        try:
            return forward(**inputs)
        finally:
            for module in self._hooked:
                vars(module)[_PLAN] = None


def _enter_encoder(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    plan = getattr(encoder, _PLAN)
    if plan is None:
        return None
    if plan.narrows:  # an argument, unlike the plan, is there when checkpointing recomputes
        kwargs = {**kwargs, "kept": plan.kept, "kept_after": plan.last_attention}
    if plan.row is None:
        return args, kwargs
    return (), plan.row.inputs_for(encoder, by_name(getattr(encoder, _PARAMETERS), args, kwargs))


def _narrow(attention: nn.Module, args: object, kwargs: dict[str, Any], outputs: Any) -> Any:
    if kwargs.get("kept_after") is not attention:
        return None
    if isinstance(outputs, Tensor):
        return _select(outputs, kwargs["kept"])
    return (_select(outputs[0], kwargs["kept"]), *outputs[1:])


def _before_pooler(layers: nn.Module, args: object, kwargs: object, outputs: Any) -> Any:
    plan = getattr(layers, _PLAN)
    if plan is None or plan.row is None:
        return None
    return _restored(outputs, plan.row) if plan.kept is None or plan.pools else None


def _leave_encoder(encoder: nn.Module, args: object, kwargs: object, outputs: Any) -> Any:
    plan = getattr(encoder, _PLAN)
    if plan is None or (plan.kept is None and plan.row is None):
        return None
    if plan.kept is None:
        return _restored(outputs, plan.row)
    if plan.narrows:
        return None
    if plan.pools and plan.row is not None:
        outputs = _restored(outputs, plan.row)
    kept = _select(outputs[0], plan.kept)
    if isinstance(outputs, tuple):
        return (kept, *outputs[1:])
    return type(outputs)(**{**outputs, next(iter(outputs)): kept})


def _take_hidden(layer: nn.Module, args: tuple[Tensor]) -> Any:
    plan = getattr(layer, _PLAN, None)  # a quantized copy of the layer has only the hooks
    if plan is None or not plan.stops_early:
        return None
    plan.hidden = args[0]
    return (args[0][..., :0, :],)


def _give_bias(layer: nn.Linear, args: object, nothing: Tensor) -> Tensor | None:
    """Return the bias in place of the logits. The model may add another, as ESM does."""
    plan = getattr(layer, _PLAN, None)
    if plan is None or not plan.stops_early:
        return None
    plan.dtype = nothing.dtype
    bias = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
    return bias[None, None]


_OWN_HOOKS = (_leave_encoder, _before_pooler, _narrow, _give_bias)


def _has_hook(module: nn.Module, hook: Hook) -> bool:
    return any(hook in table.values() for table in compat.hooks(module))


def by_name(names: list[str], args: tuple[Any, ...], kwargs: Inputs) -> dict[str, Any]:
    """A call's arguments, without `dict(zip(...))` or `|`, which torch 2.6 cannot compile."""
    return {**{names[i]: value for i, value in enumerate(args[: len(names)])}, **kwargs}


def _select(hidden: Tensor, kept: Tensor) -> Tensor:
    return hidden.flatten(0, -2).index_select(0, kept)[None]


def _restored(outputs: Any, row: Any) -> Any:
    if isinstance(outputs, Mapping):
        return type(outputs)(**{name: _restored(part, row) for name, part in outputs.items()})
    if isinstance(outputs, tuple):
        return tuple(_restored(part, row) for part in outputs)
    return row.restore(outputs) if row.is_flat(outputs) else outputs
