"""Rows of different lengths as flat values plus bounds, so that no stage loops over rows."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Ragged:
    """Row `r` holds the items `bounds[r]:bounds[r + 1]`. Without values, an item is its index.

    >>> rows = Ragged(bounds=np.array([0, 3, 5]), values=np.array([7, 8, 9, 4, 5]))
    >>> rows.rows()
    [array([7, 8, 9]), array([4, 5])]
    >>> rows.spread(np.array([10, 20]))  # (rows,) -> (items,)
    array([10, 10, 10, 20, 20])
    """

    def __init__(self, bounds: Array, values: Array | None = None) -> None:
        self.bounds = bounds
        self.starts = bounds[:-1]
        self.sizes = bounds[1:] - self.starts
        self._values = values

    @classmethod
    def of_sizes(cls, sizes: Array, values: Array | None = None) -> Ragged:
        bounds = np.zeros(len(sizes) + 1, np.int64)
        np.add.accumulate(sizes, out=bounds[1:])
        return cls(bounds, values)

    @classmethod
    def of_array(cls, array: Array) -> Ragged:
        """The rows along an array's last axis. Batches repeat their shapes, so those are cached."""
        rows = cls.__new__(cls)
        rows.bounds, rows.starts, rows.sizes = _even_rows(array.size, array.shape[-1])
        rows._values = array.ravel()
        return rows

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def values(self) -> Array:
        """(items, ...)"""
        return np.arange(self.bounds[-1]) if self._values is None else self._values

    @property
    def ranks(self) -> Array:
        """Each item's place in its own row: 0, 1, 2, 0, 1, ..."""
        return self.ranges(np.zeros(len(self), np.int64))

    def rows(self) -> list[Array]:
        return np.split(self.values, self.bounds[1:-1])

    def spread(self, values: Array) -> Array:
        """A value per row -> a value per item."""
        return values.repeat(self.sizes)

    def ranges(self, firsts: Array) -> Array:
        """`firsts[r], firsts[r] + 1, ...` for the items of each row."""
        values = self.spread(firsts - self.starts)
        values += np.arange(len(values))
        return values

    def subset(self, indices: Array) -> Ragged:
        """The same rows, holding only the ascending `indices`, which become the values."""
        return Ragged(indices.searchsorted(self.bounds), indices)

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        """A value per item -> a value per row, of the same type. An empty row gets 0."""
        filled = self.sizes.nonzero()[0]
        if len(filled) == len(self):
            return operation.reduceat(values, self.starts, dtype=values.dtype)
        result = np.zeros(len(self), values.dtype)
        result[filled] = operation.reduceat(values, self.starts[filled], dtype=values.dtype)
        return result

    def sums_before(self, values: Array) -> Array:
        """For each item, the sum of the integers ahead of it in its row."""
        running = Ragged.of_sizes(values).bounds
        return running[:-1] - self.spread(running[self.starts])


@lru_cache(maxsize=1024)
def _even_rows(items: int, width: int) -> tuple[Array, Array, Array]:
    rows = Ragged(np.arange(0, items + 1, width))
    shared = (rows.bounds, rows.starts, rows.sizes)
    for array in shared:
        array.flags.writeable = False
    return shared
