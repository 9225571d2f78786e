"""Float32 matrix products by oneDNN, which on an AMD processor takes half of MKL's time.

A convolution of size 1 is the public operator that reaches oneDNN with ordinary tensors, and it has
a second derivative. The rows of a (rows, width) matrix are the pixels of an image with `width`
channels. A dilation changes nothing at that size, but keeps torch from handing the work to MKL.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from .processor import is_underused_by_mkl

IMAGES = 32  # if the rows can be split into so many, a weight's gradient takes a third less time
_LEAST_WORK = 2**25  # multiplications. With fewer, oneDNN's set-up for a new shape costs more.


def suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    """For `rows @ weight.T`."""
    if torch.compiler.is_compiling() or rows.numel() * len(weight) < _LEAST_WORK:
        return False
    are_plain = all(
        type(each) in (Tensor, nn.Parameter) and each.is_cpu and each.dtype == torch.float32
        for each in (rows, weight)
    )
    return are_plain and is_underused_by_mkl() and not torch.is_autocast_enabled("cpu")


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`"""
    image = F.conv2d(_as_image(rows), weight[:, :, None, None], bias, dilation=2)
    return image.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], len(weight))


def summed_over_rows(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, which is the gradient of such a convolution's weight."""
    shape = left.shape[1], right.shape[1], 1, 1
    return conv2d_weight(_as_image(right), shape, _as_image(left), dilation=2)[:, :, 0, 0]


def _as_image(rows: Tensor) -> Tensor:
    """(..., width) -> (images, width, 1, rows of each), with the channels last in memory."""
    images = math.gcd(rows.shape[:-1].numel(), IMAGES)
    return rows.reshape(images, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
