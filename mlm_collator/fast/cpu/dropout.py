"""Dropout from 16 random bits a value, which takes a sixth of the time of torch's on a CPU."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16
_FEWEST_VALUES = 2**14  # with fewer, seeding a generator costs more than it saves


def suits_cheap_dropout(values: Tensor, probability: float) -> bool:
    return values.numel() >= _FEWEST_VALUES and 0.001 <= probability <= 0.999


def dropout(values: Tensor, probability: float) -> Tensor:
    """The probability is rounded to 16 bits. The seed is torch's, so a resume drops the same."""
    generator = np.random.SFC64(int(torch.randint(2**62, (), device="cpu")))
    draws = generator.random_raw(math.ceil(values.numel() / 4)).view(np.uint16)
    dropped_levels = round(probability * _LEVELS)
    is_kept = draws[: values.numel()].reshape(values.shape) >= dropped_levels
    kept = values * torch.from_numpy(is_kept.view(np.uint8)).to(values.dtype)
    # Not folded into the mask, where bfloat16 would round the factor.
    return kept.mul_(_LEVELS / (_LEVELS - dropped_levels))
