"""Counts the kernels that a piece of code launches, which stand for a small model's time."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FREE = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_SDPA = F.scaled_dot_product_attention


@dataclass
class Log:
    launches: Counter = field(default_factory=Counter)
    attention_shapes: set = field(default_factory=set)
    is_paused: bool = False


@contextmanager
def counting():
    log = Log()

    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
            on_gpu = any(getattr(each, "is_cuda", False) for each in tree_leaves([args, result]))
            if on_gpu and not (log.is_paused or operator.is_view or name in _FREE):
                log.launches[name] += 1
            return result

    def attention(query, key, value, *others, **options):
        log.attention_shapes.add(query.shape)
        return _OneLaunch.apply(
            log, lambda *qkv: _SDPA(*qkv, *others, **options), query, key, value
        )

    with Launches(), patch.object(F, "scaled_dot_product_attention", attention):
        yield log


class _OneLaunch(torch.autograd.Function):
    """Attention is one launch in each pass, also on the stand-in, which has no fused kernel."""

    @staticmethod
    def forward(ctx, log, attend, *tensors):
        log.launches["attention"] += 1
        with patch.object(log, "is_paused", True), torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in tensors]
            ctx.log, ctx.graph = log, (attend(*leaves), leaves)
        return ctx.graph[0].detach()

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.launches["attention"] += 1
        with patch.object(ctx.log, "is_paused", True):
            return None, None, *torch.autograd.grad(*ctx.graph, gradient)


@contextmanager
def without_waits():
    """Within this, any wait of the host for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
