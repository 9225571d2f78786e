"""An accelerator that computes on the CPU, and logs each launch and each wait of the host.

Importing this adds a device to torch for good, so only a process of its own may.
"""

import os
import traceback
from collections import Counter
from contextlib import contextmanager

import torch
from torch.nn import functional as F
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

NAME, aten = "counting", torch.ops.aten
backend_registration._setup_privateuseone_for_python_backend(NAME)
DEVICE = torch.device(NAME, 0)
os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)

_READS = ("_local_scalar_dense", "equal", "nonzero", "masked_select")  # the host needs the result
_FREE = ("_unsafe_view", "empty_like", "new_empty", "new_empty_strided")


class Log:
    def __init__(self):
        self.launches, self.waits, self.attention_shapes = Counter(), Counter(), set()


_log = Log()


@contextmanager
def counting():
    _log.__init__()
    yield (result := Log())
    vars(result).update(vars(_log))
    _log.__init__()


def _wait():
    callers = [f for f in traceback.extract_stack() if f.filename != __file__]
    place = next(f for f in reversed(callers) if "/torch/" not in f.filename)
    _log.waits[f"{os.path.basename(place.filename)}:{place.name}"] += 1


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_host = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force):
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        name, target = operator.overloadpacket.__name__, (kwargs or {}).get("device") or DEVICE
        to_host = target.type == "cpu" or (name == "copy_" and args[0].is_cpu)
        by_mask = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        blocking = (
            name == "copy_" and args[1].is_cpu and not (args[2:] == (True,) and _pinned(args[1]))
        )
        if to_host or by_mask or blocking or name in _READS:
            _wait()
        elif not operator.is_view and name not in _FREE:
            _log.launches[name] += 1
        plain_args, plain_kwargs = _on_host((args, kwargs or {}))
        result = operator(*plain_args, **plain_kwargs)
        if operator._schema.is_mutable:
            return None if result is None else (kwargs or {}).get("out", args[0])
        return result if to_host else tree_map_only(torch.Tensor, OnDevice, result)


def _on_host(values):
    values = tree_map_only(torch.device, lambda _: torch.device("cpu"), values)
    return tree_map_only(OnDevice, lambda tensor: tensor.on_host, values)


def _pin(tensor):
    if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise RuntimeError("more than one element of the written-to tensor refers to one location")
    pinned = tensor.clone()
    pinned.untyped_storage().is_pinned_here = True
    return pinned


def _pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_pinned_here")


def _factory(operator):
    return lambda *args, **kwargs: OnDevice(operator(*args, **_on_host(kwargs)))


def _copy(source, target, non_blocking=False):
    """`torch.tensor(values, device=...)` comes here."""
    _wait()
    _on_host(target).copy_(_on_host(source))
    return target


class _Fused(torch.autograd.Function):
    """A function as one launch forward, and one backward."""

    @staticmethod
    def forward(ctx, function, *tensors):
        _log.launches["attention"] += 1
        _log.attention_shapes.add(tensors[0].shape)
        with torch.enable_grad():
            leaves = [each.on_host.detach().requires_grad_() for each in tensors]
            ctx.graph = function(*leaves), leaves
        return OnDevice(ctx.graph[0].detach())

    @staticmethod
    def backward(ctx, gradient):
        _log.launches["attention"] += 1
        return None, *map(OnDevice, torch.autograd.grad(*ctx.graph, gradient.on_host))


def _attention(*args, sdpa=F.scaled_dot_product_attention, **kwargs):
    if args[0].is_cpu:
        return sdpa(*args, **kwargs)
    return _Fused.apply(lambda *qkv: sdpa(*qkv, *_on_host(args[3:]), **_on_host(kwargs)), *args[:3])


F.scaled_dot_product_attention, torch.Tensor.pin_memory = _attention, _pin
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # or a move would untie the weights
torch.accelerator.empty_cache = lambda: None
vars(torch.get_device_module(NAME)).update(
    get_rng_state=lambda *_: torch.get_rng_state(),
    set_rng_state=lambda state, *_: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.bfloat16],
)
_KERNELS = torch.library.Library("aten", "IMPL")
_KERNELS.impl("_copy_from", _copy, "PrivateUse1")
for _operator in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    *(getattr(aten.arange, overload) for overload in ("default", "start", "start_step")),
):
    _KERNELS.impl(_operator, _factory(_operator), "PrivateUse1")
