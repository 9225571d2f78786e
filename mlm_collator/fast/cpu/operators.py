"""Swaps three of torch's operators for faster ones, during one forward pass on a CPU.

    F.linear                         products.py    2 times as fast in float32
    F.dropout                        dropout.py     5 times
    F.scaled_dot_product_attention   attention.py   1.4 times with dropout, and 3 times in bfloat16

They are used only on AMD's processors, and these figures are for one with AVX-512. Without that,
the products are left to torch. The model is not touched, and autograd derives the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from . import attention, dropout, products
from .processor import is_amd_with_mkl

_FEWEST_STATES = 2**15  # tokens times width. With fewer, watching each operator costs more.


def pay_for(model: nn.Module, ids: Tensor) -> bool:
    width = getattr(getattr(model, "config", None), "hidden_size", 0)
    return ids.is_cpu and ids.numel() * width >= _FEWEST_STATES and is_amd_with_mkl()


class FasterOperators(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FASTER and args and type(args[0]) is Tensor and args[0].is_cpu:
            result = _FASTER[func](*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


# Each takes the arguments of torch's function, and returns None to leave the call to that.


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    suits = weight.ndim == 2 and products.suits_onednn(rows, weight)
    return products.linear(rows, weight, bias) if suits else None


def _dropout(values: Tensor, p: float, training: bool, inplace: bool) -> Tensor | None:
    suits = training and not inplace and dropout.suits_cheap_dropout(values, p)
    return dropout.dropout(values, p) if suits else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    has_bias = attn_mask is not None and attn_mask.is_floating_point()
    if not (has_bias or is_causal or enable_gqa) and attention.suits_plain_attention(
        query, dropout_p
    ):
        return attention.attend(query, key, value, attn_mask, dropout_p, scale)
    return None


_FASTER: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.dropout: _dropout,
    F.scaled_dot_product_attention: _attention,
}
