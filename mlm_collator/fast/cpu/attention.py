"""Attention by its definition, where torch's own is slower on a CPU.

With dropout, torch takes these same steps in float32, and draws slowly. In bfloat16, the backward
pass of its fused kernel is three times slower than they are.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..attention.kernels import computing_dtype
from .dropout import dropout, suits_cheap_dropout
from .processor import has_bfloat16

_LONGEST_WITHOUT_DROPOUT = 512  # beyond this, the fused kernel's saving of memory counts for more


def suits_plain_attention(query: Tensor, dropout_probability: float) -> bool:
    if dropout_probability:
        return True
    is_bfloat16 = computing_dtype(query) == torch.bfloat16 and has_bfloat16()
    return is_bfloat16 and query.requires_grad and query.shape[-2] <= _LONGEST_WITHOUT_DROPOUT


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_probability: float,
    scale: float | None,
) -> Tensor:
    """`F.scaled_dot_product_attention`, for a `mask` of truth values."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if mask is not None:
        bias = torch.where(mask, 0, torch.finfo(scores.dtype).min)
        scores += bias.to(scores.dtype)
    weights = scores.softmax(-1)
    if suits_cheap_dropout(weights, dropout_probability):
        weights = dropout(weights, dropout_probability)
    else:
        weights = torch.dropout(weights, dropout_probability, train=True)
    outputs = weights @ value
    return outputs if mask is None else outputs * mask.any(-1, keepdim=True)  # one may see none
