"""Ragged data as one flat array plus bounds, so that no stage loops over sequences."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Groups:
    """Consecutive items in groups: group `g` holds the items `bounds[g]:bounds[g + 1]`."""

    def __init__(self, bounds: Array) -> None:
        self.bounds = bounds
        self.starts = bounds[:-1]
        self.sizes = bounds[1:] - self.starts
        self._ranks: Array | None = None

    @classmethod
    def of_sizes(cls, sizes: Array) -> Groups:
        bounds = np.zeros(len(sizes) + 1, np.int64)
        np.add.accumulate(sizes, out=bounds[1:])
        return cls(bounds)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def ranks(self) -> Array:
        """Each item's place in its own group: 0, 1, 2, 0, 1, ..."""
        if self._ranks is None:
            self._ranks = np.arange(self.bounds[-1], dtype=np.uint32)
            self._ranks -= self.spread(self.starts.astype(np.uint32))
        return self._ranks

    def spread(self, values: Array) -> Array:
        """A value per group -> a value per item."""
        return values.repeat(self.sizes)

    def ranges(self, firsts: Array) -> Array:
        """`firsts[g], firsts[g] + 1, ...` for the items of each group."""
        values = self.spread(firsts - self.starts)
        values += np.arange(len(values))
        return values

    def subset(self, indices: Array) -> Groups:
        """The same groups, holding only the items at the ascending `indices`."""
        return Groups(indices.searchsorted(self.bounds))

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        """A value per item -> a value per group, of the same type. An empty group gets 0."""
        filled = self.sizes.nonzero()[0]
        if len(filled) == len(self):
            return operation.reduceat(values, self.starts, dtype=values.dtype)
        result = np.zeros(len(self), values.dtype)
        result[filled] = operation.reduceat(values, self.starts[filled], dtype=values.dtype)
        return result

    def sums_before(self, values: Array) -> Array:
        """For each item, the sum of the values ahead of it in its group."""
        running = Groups.of_sizes(values).bounds
        return running[:-1] - self.spread(running[self.starts])
