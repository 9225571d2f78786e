"""Token co-occurrence counts, and the word vectors that a truncated SVD makes of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...ragged import Array, Ragged

_MOST_TOKENS = 2**15  # rarer ones occur too seldom in a sample to be placed
_CONTEXTS = 1024  # the commonest tokens, which serve as contexts
# Context offsets, counted apart. The near ones tell a token's part of speech, the last its topic.
_OFFSETS = ((-2,), (-1,), (1,), (2,), (-8, -6, -5, -4, -3, 3, 4, 5, 6, 8))
_EMPHASIS = 0.25  # a token counts by this power of its frequency


class Sparse(NamedTuple):
    rows: Array  # ascending
    columns: Array
    values: Array
    height: int

    def __matmul__(self, dense: Tensor) -> Tensor:
        starts = torch.from_numpy(self.rows.searchsorted(np.arange(self.height)))
        columns, values = torch.from_numpy(self.columns), torch.from_numpy(self.values).float()
        return F.embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=values)

    def transposed(self, height: int) -> Sparse:
        order = self.columns.astype(np.uint16).argsort(kind="stable")  # a radix sort
        return Sparse(self.columns[order], self.rows[order], self.values[order], height)


class Counts:
    """Co-occurrence counts. Tokens are indexed by frequency rank, and `ids` gives their ids."""

    def __init__(self, sequences: Ragged) -> None:
        counts = np.bincount(sequences.values)
        self.ids = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MOST_TOKENS)]
        self.counts = counts[self.ids]
        ranks = np.full(len(counts), len(self.ids), np.int32)
        ranks[self.ids] = np.arange(len(self.ids))
        self._ranks = ranks[sequences.values]
        self._room = (sequences.spread(sequences.sizes) - sequences.ranks).astype(np.int32)

    def pairs(self, offsets: Sequence[int], columns: int) -> Sparse:
        """How often each of the commonest tokens stands at these offsets from each token."""
        keys = []
        for offset in offsets:
            left, right = self._ranks[: -abs(offset)], self._ranks[abs(offset) :]
            own, other = (left, right) if offset > 0 else (right, left)
            in_one_sequence = self._room[: len(own)] > abs(offset)
            kept = in_one_sequence & (own < len(self.ids)) & (other < columns)
            keys.append(own[kept] * columns + other[kept])
        found, counts = np.unique(np.concatenate(keys), return_counts=True)
        rows, places = np.divmod(found.astype(np.int64), columns)
        return Sparse(rows, places, counts.astype(np.float64), len(self.ids))

    def vectors(self, size: int) -> Tensor:
        """Unit vectors of shape (tokens, size), from a truncated SVD of smoothed PMI, or zeros."""
        width = min(_CONTEXTS, len(self.ids))
        views = [_smoothed_pmi(self.pairs(offsets, width)) for offsets in _OFFSETS]
        flipped = [view.transposed(width) for view in views]
        emphasis = torch.from_numpy(self.counts ** (2 * _EMPHASIS)).float()[:, None]
        emphasis /= emphasis.sum()

        def centred(basis: Tensor) -> Tensor:
            parts = zip(views, basis.chunk(len(views)), strict=True)
            product = torch.stack([view @ part.contiguous() for view, part in parts]).sum(0)
            return product - (emphasis * product).sum(0)

        generator = torch.Generator().manual_seed(0)
        basis = torch.randn(width * len(views), size + 16, generator=generator)
        for _ in range(4):  # subspace iteration
            weighted = emphasis * centred(basis)
            product = torch.cat([view @ weighted for view in flipped])
            basis = torch.linalg.qr(product + 1e-8 * basis).Q  # a low rank alone could give NaN
        projected = centred(basis)
        squares, axes = torch.linalg.eigh((emphasis * projected).T @ projected)
        squares, axes = squares.flip(0)[:size], axes.flip(1)[:, :size]
        vectors = projected @ axes / squares.clamp(min=1e-4 * squares[0] + 1e-12) ** 0.25
        return F.pad(F.normalize(vectors), (0, size - vectors.shape[1]))

    def predictor(self, vectors: Tensor, offset: int) -> Tensor:
        """The matrix that best turns the vector of the token at `offset` into a token's own."""
        pairs = self.pairs([-offset], len(self.ids))  # a row for the neighbour
        shares = torch.from_numpy(np.bincount(pairs.rows, pairs.values, len(self.ids))).float()
        total = shares.sum().clamp(min=1)
        known = vectors - shares @ vectors / total
        spread = (known.T * shares) @ known / total + 0.1 * torch.eye(vectors.shape[1])
        return torch.linalg.solve(spread, known.T @ (pairs @ vectors) / total)


def _smoothed_pmi(pairs: Sparse) -> Sparse:
    """Smoothed pointwise mutual information: log(1 + observed / expected)."""
    by_row, by_column = (np.bincount(each, pairs.values)[each] for each in pairs[:2])
    return pairs._replace(values=np.log1p(pairs.values * pairs.values.sum() / (by_row * by_column)))
