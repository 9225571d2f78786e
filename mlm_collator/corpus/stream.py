"""Streaming: rows that are read and tokenized during training.

A reader is one loader's worker on one rank. It takes its own pieces of the files, a window of text
at a time, and shuffles each window's rows. So its position is a few numbers, from which it can
resume without reading what came before. A shuffle buffer, by contrast, is lost with the process.
"""

from __future__ import annotations

import heapq
import sys
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from itertools import count, filterfalse, islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from torch.utils.data import IterableDataset, get_worker_info

from ..vocabulary import Vocabulary
from .census import Census, Tally, check_unknown
from .chunking import RowFormat
from .selection import Corpus, RowSelection, concatenated
from .sources import Part, Source, Sources
from .split import NO_SPLIT, Split, shares

Row = dict[str, Any]

SAMPLE_ROWS = 2000  # to evaluate on, and to count tokens in
_WINDOW = 2**22  # characters
_CHARACTERS_PER_TOKEN = 4
_IMBALANCE = 1.25  # the most that a reader may have to read, over the mean
_DRAWS = 1024  # sources that are chosen together


@dataclass
class ReadPosition:
    """Where a window begins, and how many rows were given before it and of it."""

    round: int = 0
    piece: int = 0
    record: int = 0
    earlier: int = 0
    row: int = 0
    alone: bool = False  # there is too little text to share, so this reader takes all of it

    def move(self, **to: int) -> None:
        vars(self).update(to, row=0)


@dataclass(frozen=True)
class Pool:
    """Pieces that are shuffled together."""

    name: str
    pieces: Sequence[Part]
    layout: RowFormat
    split: Split = NO_SPLIT
    held_out: bool = False  # which side of the split it keeps
    seed: int = 0
    window: int = _WINDOW
    limit: int | None = None  # the rows of a round, which are then the same in each

    def rows(self, place: ReadPosition, reader: int, readers: int) -> Iterator[Row]:
        """A reader's rows from `place` to the end of that round. `place` moves along with them."""
        window: list[Any] = []
        size = 0
        quota = sys.maxsize if self.limit is None else len(range(reader, self.limit, readers))
        for piece, record, items in self._records(replace(place), reader, readers):
            if size >= self.window:
                yield from self._shuffled(window, place, reader, quota)
                if place.earlier + place.row == quota:
                    return
                place.move(piece=piece, record=record, earlier=place.earlier + place.row)
                window, size = [], 0
            window += items
            size += sum(map(_size, items))
        yield from self._shuffled(window, place, reader, quota)

    def _records(
        self, start: ReadPosition, reader: int, readers: int
    ) -> Iterator[tuple[int, int, list[Any]]]:
        """Each record's piece and number, and what this pool takes of it."""
        rng = np.random.default_rng([self.seed, start.round if self.limit is None else 0])
        pieces = [self.pieces[at] for at in rng.permutation(len(self.pieces))]
        hands = _shard_pieces(pieces, readers)
        own = pieces if hands is None else hands[reader]
        for number in range(start.piece, len(own)):
            first = start.record if number == start.piece else 0
            for at, record in islice(enumerate(own[number]), first, None):
                if hands is not None or (number + at) % readers == reader:
                    items = self.layout.pieces(record) if isinstance(record, str) else [record]
                    yield number, at, list(filter(self._keeps, items))

    def _keeps(self, item: str | Row) -> bool:
        return self.split.holds_out(item) == self.held_out

    def _shuffled(
        self, window: list[Any], place: ReadPosition, reader: int, quota: int
    ) -> Iterator[Row]:
        if not window:
            return
        is_text = isinstance(window[0], str)
        table = self.layout.tokenize(window).rows if is_text else pa.Table.from_pylist(window)
        rows = (self.layout.pack(table) if self.layout.kind == "packed" else table).to_pylist()
        rng = np.random.default_rng([self.seed, reader, place.round, place.piece, place.record])
        for at in rng.permutation(min(len(rows), quota - place.earlier))[place.row :]:
            place.row += 1
            yield rows[at]


def _size(item: str | Row) -> int:
    return len(item) if isinstance(item, str) else _CHARACTERS_PER_TOKEN * len(item["input_ids"])


def _shard_pieces(pieces: list[Part], readers: int) -> list[list[Part]] | None:
    """Shard the pieces among the readers. None if they do not divide evenly."""
    sizes = [piece.size for piece in pieces]
    loads = [(0, reader) for reader in range(readers)]
    owners = {}
    for at in sorted(range(len(pieces)), key=sizes.__getitem__, reverse=True):
        load, owners[at] = loads[0]
        heapq.heapreplace(loads, (load + sizes[at], owners[at]))
    if max(loads)[0] > _IMBALANCE * sum(sizes) / readers or (readers > 1 and not min(loads)[0]):
        return None
    hands: list[list[Part]] = [[] for _ in range(readers)]
    for at, piece in enumerate(pieces):
        hands[owners[at]].append(piece)
    return hands


class RowStream(IterableDataset[Row]):
    """One pass over a pool in each epoch or, with weights, an endless mix of several.

    It is sharded and resumed through the same methods as a `datasets.IterableDataset`.
    """

    num_shards = 2**31  # any number of ranks can share it

    def __init__(self, pools: list[Pool], weights: Sequence[float] | None) -> None:
        self._pools, self._weights = pools, weights
        self._rank, self._ranks, self._epoch = 0, 1, 0
        self._start: dict[str, Any] | None = None
        self._given, self._places = 0, [ReadPosition() for _ in pools]

    def shard(self, num_shards: int, index: int, contiguous: bool = False) -> RowStream:
        share = copy(self)
        share._rank, share._ranks = index, num_shards
        return share

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        places = list(map(asdict, self._places))
        return {"epoch": self._epoch, "given": self._given, "places": places}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = state

    def __iter__(self) -> Iterator[Row]:
        worker = get_worker_info()
        workers, index = (worker.num_workers, worker.id) if worker else (1, 0)
        reader, readers = index * self._ranks + self._rank, workers * self._ranks
        self._given, self._places = 0, [ReadPosition(self._epoch) for _ in self._pools]
        if self._start is not None and self._start["epoch"] == self._epoch:
            self._given = self._start["given"]
            self._places = [ReadPosition(**place) for place in self._start["places"]]

        if self._weights is None:
            rows = self._pools[0].rows(self._places[0], reader, readers)
        else:
            rows = self._mixed(np.array(self._weights), reader, readers)
        for row in rows:
            self._given += 1
            yield row

    def _mixed(self, weights: Any, reader: int, readers: int) -> Iterator[Row]:
        pairs = zip(self._pools, self._places, strict=True)
        sources = [_endless(pool, place, reader, readers) for pool, place in pairs]
        first, skipped = divmod(self._given, _DRAWS)
        for block in count(first):
            rng = np.random.default_rng([self._pools[0].seed, reader, block, _DRAWS])
            for choice in rng.choice(len(sources), _DRAWS, p=weights / weights.sum())[skipped:]:
                yield next(sources[choice])
            skipped = 0


def _endless(pool: Pool, place: ReadPosition, reader: int, readers: int) -> Iterator[Row]:
    while True:
        yield from pool.rows(place, *((0, 1) if place.alone else (reader, readers)))
        is_empty = not place.earlier + place.row
        if is_empty and place.alone:
            raise ValueError(f"{pool.name} has a weight but no training rows. Give it 0, or text.")
        place.move(
            round=place.round + 1, piece=0, record=0, earlier=0, alone=place.alone | is_empty
        )


def training_stream(
    sources: Sequence[Source], layout: RowFormat, selection: RowSelection, seed: int
) -> RowStream:
    weights, limit, split = selection.weights, selection.max_train, selection.split
    pools = [Pool(s.name, s.pieces(), layout, split, False, seed, _WINDOW, limit) for s in sources]
    if weights is None:
        pieces = [piece for pool in pools for piece in pool.pieces]
        return RowStream([replace(pools[0], pieces=pieces)], None)
    if limit is not None:
        limits = np.maximum(shares(limit, weights), 1).tolist()
        pools = [replace(pool, limit=own) for pool, own in zip(pools, limits, strict=True)]
    return RowStream(pools, weights)


def survey(
    sources: Sources,
    layout: RowFormat,
    vocabulary: Vocabulary,
    selection: RowSelection,
    *,
    evaluates: bool,
) -> Corpus:
    """Estimate a stream's token counts and take its validation rows, from a sample."""

    def samples(
        part: list[Source], total: int, split: Split, *, held_out: bool = False
    ) -> list[tuple[str, pa.Table]]:
        counts = np.maximum(shares(total, [source.size for source in part]), min(total // 50, 20))
        pools = [Pool(source.name, source.pieces(), layout, split, held_out) for source in part]
        pairs = zip(pools, counts, strict=True)
        return [(pool.name, _sample(pool, max(int(rows), 1))) for pool, rows in pairs]

    train = samples(sources.train, SAMPLE_ROWS, selection.split)
    validation, total = [], selection.max_validation or SAMPLE_ROWS
    if evaluates and sources.validation:
        validation = samples(sources.validation, total, NO_SPLIT)
    elif evaluates and selection.split != NO_SPLIT:
        validation = samples(sources.train, total, selection.split, held_out=True)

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
    return Corpus(None, rows, by_source, counts, longest, first_rows, tally, is_sampled=True)


def _opening(source: Source, layout: RowFormat, split: Split) -> tuple[list[int], Tally]:
    """A source's first row, and a tally of its first texts."""
    if source.is_tokenized:
        return next((row["input_ids"] for row in source if not split.holds_out(row)), []), Tally()
    pieces: list[str] = []
    size = unread = 0
    for text in source:
        pieces += filterfalse(split.holds_out, layout.pieces(text)[:16])
        size, unread = size + len(text), unread + layout.unread(text)
        if size > _WINDOW // 16:
            break
    done = layout.tokenize(pieces)
    tally = Tally.of(pieces, done, unread)
    tally.check(source.name)
    return (done.rows["input_ids"][0].as_py() if len(done.rows) else []), tally


def _sample(pool: Pool, rows: int) -> pa.Table:
    window = min(_WINDOW, rows * pool.layout.length * _CHARACTERS_PER_TOKEN)
    sampled = islice(replace(pool, window=window).rows(ReadPosition(), 0, 1), rows)
    return pa.Table.from_pylist(list(sampled))
