"""Which held-out texts are scored: those that are new to the model, in any kind of corpus."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from ...ragged import Array, Ragged
from ...stats import FEWEST_EXAMPLES
from ...vocabulary import Vocabulary
from ..chunking import RowFormat
from ..selection import LeftOut, RowSelection, Scored, concatenated, fair_shares, spread
from ..texts import Texts, ids_of
from .overlap import Verdict

# Texts that a sketch cannot test are taken for new if it tests so many, and finds so few copies.
_FEWEST_TESTED, _MOST_COPIES = 10, 0.1


class HeldOut(NamedTuple):
    """Each source's held-out texts, or a sample of them."""

    names: list[str]
    texts: list[Texts]
    layout: RowFormat
    vocabulary: Vocabulary

    def ids(self) -> Ragged:
        return ids_of(self.texts, self.vocabulary)

    def new(self, found: Verdict | None, selection: RowSelection) -> tuple[HeldOut, LeftOut]:
        """Less the copies that were `found` in this run's training text, or in an earlier one's.

        Where most texts of a source are copies, the rest probably are too, so none is kept.
        """
        ids = self.ids()
        if not (selection.checks_overlap and len(ids)):
            return self, LeftOut()
        sources = Ragged.of_sizes(np.array([len(own.sizes) for own in self.texts]))

        def with_the_rest(is_copy: Array, tested: Array) -> Array:
            return is_copy | sources.spread(2 * _counts(sources, is_copy) > tested)

        repeated, earlier, untested = np.zeros((3, len(ids)), bool)
        if found is not None:
            repeated = with_the_rest(found.is_copy, sources.sizes)
        for sketch in selection.trained_before:
            is_copy, is_new, _ = sketch.verdict(ids, self.layout.tokenizer)
            tested, copies = _counts(sources, is_copy | is_new), _counts(sources, is_copy)
            earlier |= with_the_rest(is_copy, np.maximum(tested, _FEWEST_TESTED))
            if sketch.held_out not in selection.held_out:  # or that run held these out too
                seems_new = (tested >= _FEWEST_TESTED) & (copies <= _MOST_COPIES * tested)
                untested |= ~is_new & ~sources.spread(seems_new)

        causes = repeated, earlier & ~repeated, untested & ~earlier & ~repeated
        left_out = LeftOut(*(int(each.sum()) for each in causes))
        unwanted = Ragged(sources.bounds, repeated | earlier | untested).rows()
        kept = list(map(self.layout.without, self.texts, unwanted))
        if any(left_out) and _row_count(kept) < FEWEST_EXAMPLES:
            kept = [Texts.joined([]) for _ in kept]
        return self._replace(texts=kept), left_out

    def limited(self, rows: int | None) -> HeldOut:
        """At most so many rows, from all over each source. Packing makes about so many of them."""
        if rows is None:
            return self
        sizes = [len(own.rows) for own in self.texts]
        if self.layout.kind == "packed":
            tokens = sum(int(own.sizes.sum()) for own in self.texts)
            rows = -(-rows * self.layout.length * sum(sizes) // max(tokens, 1))
        chosen = map(spread, sizes, fair_shares(rows, sizes))
        flags = (np.bincount(own, minlength=n) > 0 for own, n in zip(chosen, sizes, strict=True))
        return self._replace(texts=list(map(Texts.in_rows, self.texts, flags)))

    def scored(self, limit: int | None, left_out: LeftOut, *, is_sample: bool) -> Scored:
        """The rows as a dataset, packed if the layout is."""
        limited = self.limited(limit)
        tables = [self.layout.finished(own.rows) for own in limited.texts]
        sizes = list(map(len, tables))
        counts = sizes if limit is None else fair_shares(limit, sizes)
        tables = [
            table.take(spread(len(table), count)) if count < len(table) else table
            for table, count in zip(tables, counts, strict=True)
        ]
        is_sample |= _row_count(limited.texts) < _row_count(self.texts)
        longest = max((Texts.of_rows(table).sizes.max(initial=0) for table in tables), default=0)
        rows, by_source = concatenated(list(zip(self.names, map(_dataset, tables), strict=True)))
        return Scored(rows, by_source, int(longest), left_out, is_sample)


def _counts(sources: Ragged, flags: Array) -> Array:
    return sources.subset(np.flatnonzero(flags)).sizes


def _row_count(texts: Sequence[Texts]) -> int:
    return sum(len(own.rows) for own in texts)


def _dataset(table: pa.Table) -> datasets.Dataset:
    return datasets.Dataset(table, fingerprint="scored")  # or it would hash them all
