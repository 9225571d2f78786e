"""How far rounding may move a model's outputs, by the precision that it really computes in."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from ..outputs import relative_error

ROUNDED = 5e-2  # for products of 8 to 11 bits: bfloat16, float16 and TF32


def tolerance(model: nn.Module, run: Callable[[], object]) -> float:
    """The relative error that rounding may cause in `run`, which calls the model.

    The weights' dtype does not tell, as a wrapper may turn autocast on within the call.
    """
    dtypes = set()
    layer = next((each for each in model.modules() if isinstance(each, nn.Linear)), nn.Identity())
    with layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype)):
        run()
    weights = next(model.parameters())
    is_half = min(dtype.itemsize for dtype in dtypes or [weights.dtype]) < 4
    if is_half or _rounds_float32(weights.device):
        return ROUNDED
    return 1e-4 if weights.is_cpu else 5e-3  # cuDNN's convolutions use TF32 by default


def _rounds_float32(device: torch.device) -> bool:
    """Whether float32 products lose bits, as under TF32. Several settings can ask for that."""
    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), device="cpu")
    on_device, exact = values.to(device), values.double()
    return relative_error(F.linear(on_device, on_device).cpu(), exact @ exact.T) > 1e-5
