"""A stream's token counts and its rows to score, from samples that are taken before training."""

from __future__ import annotations

from dataclasses import replace
from itertools import filterfalse, islice
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary
from .census import Census, Tally, check_unknown
from .chunking import RowFormat
from .overlap import HeldOutWindows, row_sizes, running_ids
from .selection import Corpus, RowSelection, concatenated, rows_to_score
from .sources import Source, Sources
from .split import NO_SPLIT, Split, shares
from .stream import CHARACTERS_PER_TOKEN, Pool, ReadPosition, ScoredText

SAMPLE_ROWS = 2000  # to evaluate on, and to count tokens in
_OPENING = 2**18  # the characters of a source in which the tokens that are cut off are counted


class Sample(NamedTuple):
    name: str
    rows: pa.Table


def survey(
    sources: Sources,
    layout: RowFormat,
    vocabulary: Vocabulary,
    selection: RowSelection,
    *,
    evaluates: bool,
) -> tuple[Corpus, ScoredText | None]:
    """The corpus less its training rows, and the text that those must not repeat."""
    training_pools = _pools(sources.train, layout, SAMPLE_ROWS, selection.split)
    train = [_random_rows(pool, count) for pool, count in training_pools]

    wanted = selection.max_validation or SAMPLE_ROWS
    held_out_pools = []
    if sources.validation:
        held_out_pools = _pools(sources.validation, layout, wanted, NO_SPLIT)
    elif selection.split != NO_SPLIT:
        held_out_pools = _pools(sources.train, layout, wanted, selection.split, held_out=True)
    scored, left_out = None, 0
    if selection.checks_overlap and train:  # even with no evaluation, as a resume may add one
        validation, left_out, scored = _new_rows(held_out_pools, train, vocabulary, selection)
    else:
        validation = [_random_rows(pool, count) for pool, count in held_out_pools if evaluates]
    if not evaluates:
        validation, left_out = [], 0

    censuses = [(name, Census.of([rows], vocabulary)) for name, rows in (*train, *validation)]
    unknown = {name: {name: each.unknown(vocabulary)} for name, each in reversed(censuses)}
    check_unknown(unknown, strict=not selection.is_legacy)
    weights = selection.weights or [source.size for source in sources.train]
    means = [each.counts / max(each.rows, 1) for _, each in censuses[: len(train)]]
    sampled = sum(len(rows) for _, rows in train)
    counts = np.dot(weights, means) / sum(weights) * sampled if train else None

    rows, by_source = concatenated([(n, datasets.Dataset(t)) for n, t in validation if len(t)])
    longest = max(each.longest for _, each in censuses)
    split = selection.split if train else NO_SPLIT
    openings = {s.name: _opening(s, layout, split) for s in sources.train or sources.validation}
    first_rows = {name: row for name, (row, _) in openings.items() if row}
    tally = Tally.total(own for _, own in openings.values())
    corpus = Corpus(None, rows, by_source, counts, longest, first_rows, tally, is_sampled=True)
    return corpus._replace(left_out=left_out), scored


def _pools(
    sources: list[Source], layout: RowFormat, total: int, split: Split, *, held_out: bool = False
) -> list[tuple[Pool, int]]:
    """Each source's pool, and its share of `total` rows."""
    fewest = max(min(total // 50, 20), 1)
    counts = np.maximum(shares(total, [source.size for source in sources]), fewest).tolist()
    pools = [Pool(source.name, source.pieces(), layout, split, held_out) for source in sources]
    return list(zip(pools, counts, strict=True))


def _random_rows(pool: Pool, count: int) -> Sample:
    window = min(pool.window, count * pool.layout.length * CHARACTERS_PER_TOKEN)
    rows = islice(replace(pool, window=window).rows(ReadPosition(), 0, 1), count)
    return Sample(pool.name, pa.Table.from_pylist(list(rows)))


def _new_rows(
    pools: list[tuple[Pool, int]],
    train: list[Sample],
    vocabulary: Vocabulary,
    selection: RowSelection,
) -> tuple[list[Sample], int, ScoredText | None]:
    """The rows to score, how many are left out, and their text.

    What stands in the sample of the training rows is too common to keep out of the stream.
    """
    tables, text_sizes = [], []
    for pool, count in pools:
        table, sizes = _first_rows(pool, count)
        tables.append(table)
        text_sizes.append(sizes)
    windows = HeldOutWindows(tables, vocabulary, text_sizes)
    for ids in running_ids([rows for _, rows in train], vocabulary):
        windows.scan(ids)
    is_scored = rows_to_score(~windows.is_mostly_found(), windows.unfound(), selection)

    samples = []
    by_source = Ragged.of_sizes(np.array([len(table) for table in tables]), is_scored).rows()
    for (pool, count), table, own in zip(pools, tables, by_source, strict=False):
        if own.any():
            samples.append(Sample(pool.name, pool.finished(table.filter(own))[:count]))
    scored = ScoredText(windows, vocabulary) if samples else None
    return samples, int(np.count_nonzero(~is_scored)), scored


def _first_rows(pool: Pool, count: int) -> tuple[pa.Table, Array]:
    """Rows that are not yet packed, enough for `count`, and the sizes of their texts."""
    items = pool.first_items(2 * count * pool.layout.length * CHARACTERS_PER_TOKEN)
    if items and isinstance(items[0], str):
        tokenized = pool.layout.tokenize(items)
        table, text_sizes = tokenized.rows, tokenized.text_sizes
    else:
        table = pa.Table.from_pylist(items)
        text_sizes = row_sizes([table])
    if pool.layout.kind != "packed":
        table = table[:count]
    ends = np.minimum(np.cumsum(text_sizes), row_sizes([table]).sum())
    return table, np.diff(ends, prepend=0)


def _opening(source: Source, layout: RowFormat, split: Split) -> tuple[list[int], Tally]:
    """A source's first row, and a tally of its first texts."""
    if source.is_tokenized:
        return next((row["input_ids"] for row in source if not split.holds_out(row)), []), Tally()
    pieces: list[str] = []
    size = unread = 0
    for text in source:
        pieces += filterfalse(split.holds_out, layout.pieces(text)[:16])
        size, unread = size + len(text), unread + layout.unread(text)
        if size > _OPENING:
            break
    done = layout.tokenize(pieces)
    tally = Tally.of(pieces, done, unread)
    tally.check(source.name)
    return (done.rows["input_ids"][0].as_py() if len(done.rows) else []), tally
