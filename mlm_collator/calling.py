"""Helpers for calling any model, with no lasting effect on it or on a generator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

Inputs = Mapping[str, Any]
Forward = Callable[..., object]


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and the like, and afterwards give each module the mode that it had.

    `model.eval()` would also swap in the Hub kernels for inference, which may lack a backward pass.
    """
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Puts back torch's generators for the CPU and for this device, and touches no other."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)
