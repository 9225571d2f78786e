"""Keeps an index that is out of range from reaching an accelerator.

A check gives a model inputs that it may misread, such as a mask of another shape. On a CPU a wrong
index then raises, and the check has failed. On CUDA it is a device-side assert, after which every
call in the process fails. So during a check, each operation that takes indices runs on a CPU first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The operations whose CUDA kernels assert on the values that they are given.
_ASSERTING = frozenset(
    """
    getitem setitem embedding embedding_bag gather take take_along_dim put one_hot
    index_select index_add index_copy index_fill index_put index_reduce
    scatter scatter_add scatter_reduce masked_scatter repeat_interleave
    cross_entropy nll_loss binary_cross_entropy multinomial assert_async
    """.split()  # noqa: SIM905
)
_LARGEST_COPY = 2**16  # a larger tensor of floats is a table, of which only the shape matters


class IndicesTriedOnCPU(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_sharded = any(hasattr(kind, "device_mesh") for kind in types)
        if getattr(func, "__name__", "").strip("_") in _ASSERTING and not is_sharded:
            cpu_args, cpu_kwargs = recursively_apply(_stand_in, (args, kwargs))
            func(*cpu_args, **cpu_kwargs)
        return func(*args, **kwargs)


def _stand_in(tensor: Tensor) -> Tensor:
    """A tensor on the CPU that shares no memory with this one, as the operation may write."""
    if tensor.is_floating_point() and tensor.numel() > _LARGEST_COPY:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return tensor.detach().to("cpu", copy=True)
