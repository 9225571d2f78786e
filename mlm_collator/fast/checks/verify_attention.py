"""Verifies an attention kernel on a device, forward and backward, against the CPU's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention.kernels import AttentionOptions, GroupedAttention, VarlenAttention, computing_dtype
from ..outputs import relative_error
from .dry_run import Mismatch


class LayerCall(NamedTuple):
    """How a model's layer calls its attention."""

    shapes: tuple[torch.Size, ...]  # (heads, head size) of the queries, keys and values
    dtype: torch.dtype
    options: AttentionOptions

    @classmethod
    def of(cls, tensors: Sequence[Tensor], options: AttentionOptions) -> LayerCall:
        return cls(tuple(each.shape[1:] for each in tensors), computing_dtype(tensors[2]), options)


def check_kernel(kernel: type[VarlenAttention], call: LayerCall, device: torch.device) -> None:
    """Random values, as the gradients for a model's own can be mostly rounding error."""
    shapes, dtype, options = call
    sizes = np.array([(options.half_window or 0) + 70, 33, 9, 1])
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [torch.randn(sizes.sum(), *shape, generator=generator) for shape in shapes]
        if options.scale is not None:
            inputs[0] /= options.scale * shapes[0][1] ** 0.5
        attend, sent = kernel(sizes, device), [each.to(device, dtype) for each in inputs]
        found = _both_passes(attend, sent, options)
        expected = _both_passes(GroupedAttention(sizes, torch.device("cpu")), inputs, options)
        dropped, *_, of_values = _both_passes(attend, sent, options._replace(dropout=0.5))

    if not (error := max(map(relative_error, found, expected))) <= 3e-2:
        raise Mismatch(f"its outputs or gradients differ by {error:.2%}")
    # The output is linear in the values, so these are equal if both passes drop the same weights.
    passes = (of_values * inputs[2]).sum(), dropped.square().sum()
    if relative_error(dropped, found[0]) < 0.1 or relative_error(*passes) > 3e-2:
        raise Mismatch("its dropout is not the same in the forward and the backward pass")


def _both_passes(
    attend: VarlenAttention, inputs: list[Tensor], options: AttentionOptions
) -> list[Tensor]:
    """The output, and the gradients of half its square, in float32 on the CPU."""
    query, key, value = leaves = [each.detach().requires_grad_() for each in inputs]
    output = attend(query, key, value, options)
    gradients = torch.autograd.grad(output, leaves, output.detach())
    return [each.detach().cpu().float() for each in (output, *gradients)]
