"""Dispatches a model's attention to our kernels, through transformers' `AttentionInterface`.

A layer looks its attention function up in its config at every call, and again when gradient
checkpointing recomputes it. So the layers keep pointing to ours between calls, and ours passes any
call without `varlen` on to the original. The model's own config is left alone.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PretrainedConfig

from ... import compat
from ..checks.dry_run import Mismatch
from . import compiled
from .kernels import AttentionOptions, FlashAttention, GroupedAttention, VarlenAttention
from .own_flash import has_own_flash

_NAME = "mlm_collator"
_REPLACEABLE = ("sdpa", "eager")


class _Routed:
    """A proxy for a layer's config, which differs only in its attention implementation."""

    def __init__(self, config: PretrainedConfig) -> None:
        vars(self)["original"] = config

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):  # while being copied or unpickled
            raise AttributeError(name)
        value = getattr(self.original, name)
        return _NAME if name == compat.ATTENTION_NAME and value in _REPLACEABLE else value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.original, name, value)


def route(encoder: nn.Module) -> list[nn.Module]:
    """Point the attention layers to our function. Returns those that were not pointed yet."""
    layers = [
        module
        for module in encoder.modules()
        if isinstance(vars(module).get("config"), PretrainedConfig) and hasattr(module, "is_causal")
    ]
    for layer in layers:
        vars(layer)["config"] = _Routed(layer.config)
    return layers


def unroute(layers: list[nn.Module]) -> None:
    for layer in layers:
        vars(layer)["config"] = vars(layer)["config"].original


def check_routable(encoder: nn.Module) -> None:
    name = getattr(encoder.config, compat.ATTENTION_NAME)
    layers = [each for each in encoder.modules() if isinstance(vars(each).get("config"), _Routed)]
    if not layers:
        raise Mismatch("its attention does not go through AttentionInterface")
    if name not in _REPLACEABLE and not has_own_flash(encoder):
        raise Mismatch(f"it uses {name}")
    if any(layer.is_causal for layer in layers):
        raise Mismatch("its attention is causal")


def attention_arguments(encoder: nn.Module, varlen: VarlenAttention) -> dict[str, Any]:
    """The arguments that tell an encoder where the sequences end, in place of a dense mask."""
    if has_own_flash(encoder):
        assert isinstance(varlen, FlashAttention)
        return varlen.for_own_flash()
    # transformers takes any mask of four dimensions for finished, and so builds none.
    return {"attention_mask": torch.zeros(1, 1, 1, 1, device=varlen.device), "varlen": varlen}


def _attention(layer: nn.Module, *tensors: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    name = getattr(vars(layer)["config"].original, compat.ATTENTION_NAME)
    if "varlen" in kwargs:
        return _within_sequences(*tensors[:3], eager=name == "eager", **kwargs), None
    return compat.attention_function(layer, name)(layer, *tensors, **kwargs)


def _within_sequences(
    *tensors: Tensor,
    varlen: VarlenAttention,
    eager: bool,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,  # which counts the token itself
    **others: object,
) -> Tensor:
    for name in ("softcap", "s_aux", "position_bias", "head_mask"):
        if others.get(name) is not None:
            raise Mismatch(f"its attention takes {name}")
    half_window = None if sliding_window is None else sliding_window - 1
    options = AttentionOptions(scaling, dropout, half_window, eager)
    if isinstance(varlen, GroupedAttention) and torch.compiler.is_compiling():
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in tensors)
        return compiled.attend(varlen, query, key, value, options)[None]
    return varlen.for_layer(tensors, options)


AttentionInterface.register(_NAME, _attention)
