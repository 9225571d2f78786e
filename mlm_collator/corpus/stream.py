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

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..vocabulary import Vocabulary
from .chunking import RowFormat
from .copies.overlap import Guard
from .copies.sketch import Sketch
from .copies.windows import Windows
from .selection import RowSelection
from .sources import Part, Source, characters
from .split import NO_SPLIT, Split, shares
from .texts import Texts

Row = dict[str, Any]

_WINDOW = 2**22  # characters
_IMBALANCE = 1.25  # the most that a reader may have to read, over the mean
_DRAWS = 1024  # sources that are chosen together
_COUNTERS = 256  # so that the readers of a rank have one each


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


class Sieve:
    """Keeps the copies of scored texts out of a stream, and notes the texts that pass.

    The notes are in shared memory, so the run has those of the loader's workers.
    """

    def __init__(self, guard: Guard | None, length: int, vocabulary: Vocabulary) -> None:
        self._guard, self._vocabulary, self._length = guard, vocabulary, length
        self.entries = torch.tensor(Sketch(length).entries).share_memory_()
        self.tally = torch.zeros(_COUNTERS, 2, dtype=torch.int64).share_memory_()  # skipped, read

    def sift(self, texts: Texts, layout: RowFormat, reader: int, *, is_first_round: bool) -> Texts:
        windows = Windows.of(texts.ids(self._vocabulary), self._length, layout.codes)
        if self._guard is not None:
            is_copy = self._guard.is_copy(windows)
            self.tally.numpy()[reader % _COUNTERS] += is_copy.sum(), len(is_copy)
            texts, windows = layout.without(texts, is_copy), windows.without(is_copy)
        if is_first_round:
            Sketch(self._length, self.entries.numpy()).add(windows)
        return texts


@dataclass(frozen=True)
class Pool:
    """Pieces that are shuffled together."""

    name: str
    pieces: Sequence[Part]
    layout: RowFormat
    split: Split = NO_SPLIT
    seed: int = 0
    window: int = _WINDOW
    limit: int | None = None  # the rows of a round, which are then the same in each
    sieve: Sieve | None = None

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
            size += sum(map(characters, items))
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
                    yield number, at, list(filterfalse(self.split.holds_out, items))

    def _shuffled(
        self, window: list[Any], place: ReadPosition, reader: int, quota: int
    ) -> Iterator[Row]:
        if not window:
            return
        texts = self.layout.texts(window)
        if self.sieve is not None:
            texts = self.sieve.sift(texts, self.layout, reader, is_first_round=not place.round)
        rows = self.layout.finished(texts.rows).to_pylist()
        rng = np.random.default_rng([self.seed, reader, place.round, place.piece, place.record])
        for at in rng.permutation(min(len(rows), quota - place.earlier))[place.row :]:
            place.row += 1
            yield rows[at]


def _shard_pieces(pieces: list[Part], readers: int) -> list[list[Part]] | None:
    """Shard the pieces among the readers. None if they do not divide evenly."""
    sizes = [piece.size for piece in pieces]
    loads = [(0, reader) for reader in range(readers)]
    owners = {}
    for at in sorted(range(len(pieces)), key=sizes.__getitem__, reverse=True):
        load, owners[at] = loads[0]
        heapq.heapreplace(loads, (load + sizes[at], owners[at]))
    (lightest, _), (heaviest, _) = min(loads), max(loads)
    if heaviest > _IMBALANCE * sum(sizes) / readers or (readers > 1 and lightest == 0):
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

    @property
    def sieve(self) -> Sieve | None:
        return self._pools[0].sieve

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
        if place.alone:
            reader, readers = 0, 1
        yield from pool.rows(place, reader, readers)
        is_empty = place.earlier + place.row == 0
        if is_empty and place.alone:
            raise ValueError(f"{pool.name} has a weight but no training rows. Give it 0, or text.")
        place.move(
            round=place.round + 1, piece=0, record=0, earlier=0, alone=place.alone or is_empty
        )


def training_stream(
    sources: Sequence[Source],
    layout: RowFormat,
    selection: RowSelection,
    seed: int,
    sieve: Sieve | None = None,
    window: int = _WINDOW,
) -> RowStream:
    weights, limit, split = selection.weights, selection.max_train, selection.split
    pools = [
        Pool(source.name, source.pieces(), layout, split, seed, window, limit, sieve)
        for source in sources
    ]
    if weights is None:
        pieces = [piece for pool in pools for piece in pool.pieces]
        return RowStream([replace(pools[0], pieces=pieces)], None)
    if limit is not None:
        limits = np.maximum(shares(limit, weights), 1).tolist()
        pools = [replace(pool, limit=own) for pool, own in zip(pools, limits, strict=True)]
    return RowStream(pools, weights)
