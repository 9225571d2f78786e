"""Tests that need a device of type cuda: a real one, or the stand-in that `POSE=H100` loads."""

import os

import pytest
import torch
from accelerate.state import AcceleratorState
from card import HAS_FLASH
from flash_operator import flash_kernels


@pytest.fixture(scope="module", autouse=True)
def _flash_operator():
    """The stand-in computes on the CPU, for which torch has no such kernel."""
    if "POSE" not in os.environ:
        yield
        return
    with flash_kernels(None if HAS_FLASH else "raises"):
        yield


@pytest.fixture(autouse=True)
def _usable_device():
    AcceleratorState._reset_state(reset_partial_state=True)  # which remembers a Trainer's device
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.cuda.set_sync_debug_mode("default")
    try:
        assert (torch.ones(2, device="cuda") + 1).tolist() == [2, 2]
    finally:
        if "POSE" in os.environ:  # so that only the test that spoilt it fails
            __import__("posing_cuda").spoilt.value = 0


@pytest.fixture
def always_unpads(monkeypatch):
    """On a GPU, a tiny model would keep its padding."""
    monkeypatch.setattr("mlm_collator.fast.call.LEAST_WORK", 0)


@pytest.fixture
def compiler():
    """A backend for torch.compile. The usual one writes kernels that only a real GPU runs."""
    torch._dynamo.reset()
    return "aot_eager" if "POSE" in os.environ else "inductor"
