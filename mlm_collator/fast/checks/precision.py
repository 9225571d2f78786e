"""How far rounding may move a model's outputs, by the precision that it really computes in."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..outputs import relative_error, tensors_in

T = TypeVar("T")

ROUNDED = 5e-2  # the least, for products of 8 to 11 bits: bfloat16, float16 and TF32


def with_tolerance(model: nn.Module, run: Callable[[], T]) -> tuple[T, float]:
    """What `run` returns, which calls the model, and the relative error that rounding may cause.

    The weights' dtype does not tell, as a wrapper may turn autocast on within the call.
    """
    dtypes = set()
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    first = layers[0] if layers else nn.Identity()
    with first.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype)):
        outputs = run()
    weights = next(model.parameters())
    if min(dtype.itemsize for dtype in dtypes or [weights.dtype]) >= 4:
        if _rounds_float32(weights.device):
            return outputs, ROUNDED
        return outputs, 1e-4 if weights.is_cpu else 5e-3  # cuDNN uses TF32 by default

    # A deep model magnifies rounding errors: roberta-base's logits move by 6% in bfloat16.
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(_with_other_last_bits))
        pairs = zip(tensors_in(run()), tensors_in(outputs), strict=True)
    errors = (2 * relative_error(*pair) for pair in pairs)
    return outputs, max([ROUNDED, *filter(math.isfinite, errors)])


def _with_other_last_bits(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    signs = torch.randint(-1, 2, output.shape, generator=torch.Generator().manual_seed(0))
    return output + output * signs.to(output) * torch.finfo(output.dtype).eps


def _rounds_float32(device: torch.device) -> bool:
    """Whether float32 products lose bits, as under TF32. Several settings can ask for that."""
    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), device="cpu")
    on_device, exact = values.to(device), values.double()
    return relative_error(F.linear(on_device, on_device).cpu(), exact @ exact.T) > 1e-5
