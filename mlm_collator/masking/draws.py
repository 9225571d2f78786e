"""Counter-based randomness: a draw is a hash of the salt, a sequence's tokens and an index.

There is no generator state, so a sequence's draws cannot depend on its batch, its padding or the
process that masks it. Only integer arithmetic is used, which no NumPy release will change.
Changing anything here changes users' evaluation sets; the golden test guards against that.
"""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache

import numpy as np

from ..ragged import Array, Ragged


class Purpose(IntEnum):
    """Each decision has its own stream, so that no two are correlated."""

    COUNT = 0
    ORDER = 1
    ARC = 2
    TREATMENT = 3
    REPLACEMENT = 4
    SPAN_LENGTH = 5
    PARITY = 6
    LEVEL = 7
    DENOISER = 8
    SHUFFLE = 9


# 0-d arrays, because NumPy converts a scalar operand again on every call.
def _constants(dtype: type, *values: int) -> list[Array]:
    return [np.array(value, dtype) for value in values]


# The constants of Wellons' lowbias32 and of the SplitMix64 finaliser: shift, multiply, shift, ...
_MIXERS = {
    4: _constants(np.uint32, 16, 0x7FEB352D, 15, 0x846CA68B, 16),
    8: _constants(np.uint64, 30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31),
}
_STEP = np.array(0x9E3779B9, np.uint32)  # 2**32 over the golden ratio; odd, so steps never repeat
_ZERO = np.array(0, np.uint32)
_STREAMS = np.arange(1, len(Purpose) + 1, dtype=np.uint64)[:, None] * np.uint64(0x9E3779B97F4A7C15)


def _mix(bits: Array) -> Array:
    """Scramble unsigned integers in place. This is a bijection: distinct ones stay distinct."""
    shift1, factor1, shift2, factor2, shift3 = _MIXERS[bits.itemsize]
    bits ^= bits >> shift1
    bits *= factor1
    bits ^= bits >> shift2
    bits *= factor2
    bits ^= bits >> shift3
    return bits


def _counters(items: Ragged, keys: Array) -> Array:
    """key, key + step, key + 2 * step, ... for the items of each sequence, modulo 2**32."""
    counters = items.spread(keys - items.starts.astype(np.uint32) * _STEP)
    counters += _steps(1 << len(counters).bit_length())[: len(counters)]
    return counters


@lru_cache(maxsize=8)
def _steps(count: int) -> Array:
    return np.arange(count, dtype=np.uint32) * _STEP


def digests(sequences: Ragged) -> Array:
    """32 bits for each sequence, from its tokens and their order. An empty one gets 0."""
    placed = _counters(sequences, _ZERO)
    placed += sequences.values.astype(np.uint32)
    return sequences.reduce(np.add, _mix(placed))


class Draws:
    """All the random numbers for one batch.

    Sequences with the same tokens and salt draw alike, unless their `numbers` differ.

    >>> sequences = Ragged(np.array([0, 3, 5]), np.array([7, 8, 9, 4, 5]))
    >>> draws, purpose = Draws(salt=0, sequences=sequences), Purpose(0)
    >>> draws.fractions(purpose).shape, draws.integers(purpose, sequences).shape
    ((2,), (5,))
    """

    def __init__(self, salt: int, sequences: Ragged, numbers: Array | None = None) -> None:
        seeds = digests(sequences).astype(np.uint64)
        if numbers is not None:
            seeds += numbers.astype(np.uint64) << np.uint64(32)
        seeds ^= np.uint64(salt)
        self._keys = _mix(seeds + _STREAMS).astype(np.uint32)  # (purpose, sequence)
        self._fractions = (self._keys >> 7 | 1) * 2.0**-25

    def fractions(self, purpose: Purpose) -> Array:
        """One uniform number per sequence, at least 2**-25 away from both 0 and 1.

        That margin is wider than the rounding error of `rate * length`, so adding a fraction and
        rounding down turns 0.15 * 100 into 15 every time.
        """
        return self._fractions[purpose]

    def integers(self, purpose: Purpose, items: Ragged) -> Array:
        """One uniform 32-bit integer per item, with no two alike in a sequence."""
        return _mix(_counters(items, self._keys[purpose]))
