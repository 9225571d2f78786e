"""Tokenized texts in their rows. A row may be one text, or hold pieces of several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary


class Texts(NamedTuple):
    """Two rows of 8 tokens that hold three texts may have the `sizes` [5, 9, 2]."""

    rows: pa.Table
    sizes: Array  # (texts,) with the special tokens around each row, so they add up to the rows'

    @classmethod
    def of_rows(cls, rows: pa.Table) -> Texts:
        """Each row is a text."""
        return cls(rows, _row_sizes(rows))

    @classmethod
    def joined(cls, parts: Sequence[Texts]) -> Texts:
        if not (filled := [part for part in parts if len(part.rows)]):
            return cls.of_rows(pa.table({}))
        tables, sizes = zip(*filled, strict=True)
        return cls(pa.concat_tables(tables), np.concatenate(sizes))

    @property
    def tokens(self) -> Ragged:
        """The ids of each row."""
        if not len(self.rows):
            return Ragged.of_sizes(np.empty(0, np.int64), np.empty(0, np.int32))
        ids = pc.list_flatten(self.rows["input_ids"]).to_numpy()
        return Ragged.of_sizes(_row_sizes(self.rows), ids)

    def ids(self, vocabulary: Vocabulary) -> Ragged:
        """The ids of each text, less the special tokens."""
        ids = self.tokens.values
        vocabulary.check("The data", ids)
        is_special = vocabulary.is_delimiter.take(ids)
        special = Ragged.of_sizes(self.sizes).subset(np.flatnonzero(is_special))
        return Ragged.of_sizes(self.sizes - special.sizes, ids[~is_special])

    def in_rows(self, is_kept: Array) -> Texts:
        """Some of the rows, and what they hold of each text."""
        if is_kept.all():
            return self
        places = np.flatnonzero(is_kept.repeat(_row_sizes(self.rows)))
        sizes = Ragged.of_sizes(self.sizes).subset(places).sizes
        return Texts(self.rows.filter(is_kept), sizes[sizes > 0])


def ids_of(parts: Sequence[Texts], vocabulary: Vocabulary) -> Ragged:
    """The ids of each text of several sources, whose rows may have other columns."""
    each = [part.ids(vocabulary) for part in parts or [Texts.joined([])]]
    sizes, ids = zip(*((own.sizes, own.values) for own in each), strict=True)
    return Ragged.of_sizes(np.concatenate(sizes), np.concatenate(ids))


def _row_sizes(rows: pa.Table) -> Array:
    if not len(rows):
        return np.empty(0, np.int64)
    return pc.list_value_length(rows["input_ids"]).to_numpy().astype(np.int64)
