"""Sources -> tokenized rows for training and for evaluation, prepared once and mapped from disk."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from ..batches.packing import WINDOW
from ..ragged import Array
from ..vocabulary import Vocabulary
from .cache import Cache
from .census import Census, check_unknown
from .layout import Layout, Tokenized
from .selection import (
    Corpus,
    Selection,
    concatenated,
    fair_shares,
    held_out_rows,
    mixture,
    select,
    spread,
)
from .sources import Source, Sources, Table
from .workers import in_parallel

_ROWS, _FILES, _CENSUS = "rows.arrow", "files.json", "census.npz"


@dataclass(frozen=True)
class Rows:
    """Rows of one source, with a key that stands for their content."""

    name: str
    dataset: datasets.Dataset
    key: object
    sizes: Array  # how many of the source's rows each of its files gave

    def __len__(self) -> int:
        return len(self.dataset)

    def at(self, indices: Array, *how: object) -> Rows:
        return replace(self, dataset=select(self.dataset, indices), key=(self.key, *how))

    def tables(self) -> Iterator[pa.Table]:
        return map(pa.Table.combine_chunks, self.dataset.with_format("arrow").iter(WINDOW))


@dataclass(frozen=True)
class Preparation:
    layout: Layout
    vocabulary: Vocabulary
    cache: Cache
    workers: int = 1
    quiet: bool = False

    def corpus(self, sources: Sources, selection: Selection, *, evaluates: bool) -> Corpus:
        """Tokenize, hold out a part of each source, pack, apply the limits and mix."""
        unknown: dict[str, tuple[int, int]] = {}
        train, validation = (
            [self._tokenized(source, selection, unknown) for source in part]
            for part in (sources.train, sources.validation if evaluates else [])
        )
        check_unknown(unknown)
        if selection.held_out:
            train, validation = _split(train, selection.held_out)
        train = self._finished(train, selection.max_train)
        validation = self._finished(validation if evaluates else [], selection.max_validation)

        censuses = [self._census(rows) for rows in train]
        longest = max(each.longest for each in (*censuses, *map(self._census, validation)))
        if selection.weights:
            train = _mixed(train, list(selection.weights))
        repeats = [
            len(rows) / max(each.rows, 1) for rows, each in zip(train, censuses, strict=True)
        ]
        counts = np.dot(repeats, [each.counts for each in censuses]) if train else None
        mixed, _ = concatenated([(rows.name, rows.dataset) for rows in train])
        held_out, by_source = concatenated([(rows.name, rows.dataset) for rows in validation])
        return Corpus(mixed, held_out, by_source, counts, longest)

    def _tokenized(
        self, source: Source, selection: Selection, unknown: dict[str, tuple[int, int]]
    ) -> Rows:
        """A source's rows. What its files hold of unknown tokens is added to `unknown`."""
        key: object = self.cache.identity(source)
        if source.is_tokenized:
            saved = [part.dataset for part in source.parts if isinstance(part, Table)]
            dataset, sizes = datasets.concatenate_datasets(saved), np.array(list(map(len, saved)))
            census = self._census(Rows(source.name, dataset, key, sizes))
            unknown[source.name] = census.unknown(self.vocabulary)
        else:
            key = key, self.layout.identity()
            entry = self.cache.entry("tokenized", key, partial(self._tokenize, source))
            sizes, *counts = np.array(json.loads((entry / _FILES).read_text()))
            dataset = _load(entry)
            for part, *pair in zip(source.parts, *counts, strict=True):
                unknown[part.name] = tuple(pair)
        return Rows(source.name, dataset, key, sizes if selection.by_file else sizes.sum()[None])

    def _tokenize(self, source: Source, folder: Path) -> None:
        totals = np.zeros((3, len(source.parts)), np.int64)  # rows, unknown tokens, tokens
        bar = self._bar(f"Tokenizing {source.name}", total=source.size, unit="B", unit_scale=True)

        def windows() -> Iterator[tuple[Array, list[str]]]:
            pieces = (
                (number, piece)
                for number, part in enumerate(source.parts)
                for text in part
                for piece in self.layout.pieces(text)
            )
            while window := list(islice(pieces, WINDOW)):
                yield np.array([number for number, _ in window]), [piece for _, piece in window]

        def tables() -> Iterator[pa.Table]:
            yield self.layout.tokenize([]).rows  # for its schema, should there be no other
            work = partial(_tokenize_window, self.layout)
            for files, size, done in in_parallel(work, windows(), self.workers):
                np.add.at(totals[0], files[done.origins], 1)
                np.add.at(totals[1], files, done.unknown)
                np.add.at(totals[2], files, done.tokens)
                bar.update(size)  # past the total of a compressed file, it only counts
                yield done.rows
            bar.total = bar.n

        with bar:
            _write(folder, tables())
        (folder / _FILES).write_text(json.dumps(totals.tolist()))

    def _finished(self, sources: list[Rows], limit: int | None) -> list[Rows]:
        if self.layout.kind == "packed":
            sources = [self._packed(rows) if len(rows) else rows for rows in sources]
        if limit is None:
            return sources
        counts = fair_shares(limit, list(map(len, sources)))
        return [
            rows.at(spread(len(rows), n) if len(rows.sizes) > 1 else np.arange(n), n)
            for rows, n in zip(sources, counts, strict=True)
        ]

    def _packed(self, rows: Rows) -> Rows:
        def pack(folder: Path) -> None:
            tables = in_parallel(self.layout.pack, rows.tables(), self.workers)
            total = -(-len(rows) // WINDOW)
            _write(folder, self._bar(f"Packing {rows.name}", tables, total=total, unit=" windows"))

        key = rows.key, self.layout.identity(), self.layout.length, self.vocabulary.pad_id
        return replace(rows, dataset=_load(self.cache.entry("packed", key, pack)), key=key)

    def _census(self, rows: Rows) -> Census:
        def count(folder: Path) -> None:
            np.savez(folder / _CENSUS, *Census.of(rows.tables(), self.vocabulary))

        entry = self.cache.entry("census", (rows.key, self.vocabulary.size), count)
        with np.load(entry / _CENSUS) as saved:
            counts, longest, number = saved.values()
        return Census(counts, int(longest), int(number))

    def _bar(self, label: str, items: Iterable[pa.Table] | None = None, **style: object) -> tqdm:
        return tqdm(items, label, disable=self.quiet, dynamic_ncols=True, **style)


def _tokenize_window(
    layout: Layout, window: tuple[Array, list[str]]
) -> tuple[Array, int, Tokenized]:
    files, pieces = window
    return files, sum(len(piece.encode()) for piece in pieces), layout.tokenize(pieces)


def _split(sources: list[Rows], percentage: float) -> tuple[list[Rows], list[Rows]]:
    train, validation = [], []
    for rows in sources:
        held_out, how = held_out_rows(rows.sizes, percentage), (percentage, len(rows.sizes))
        train.append(rows.at(np.flatnonzero(~held_out), "train", how))
        validation.append(rows.at(np.flatnonzero(held_out), "validation", how))
    if not any(map(len, validation)):
        raise ValueError(
            f"The corpus makes only {sum(map(len, sources))} row(s), too few to hold some out. Add "
            "text, lower --max_seq_length or add --validation_file."
        )
    return train, validation


def _mixed(sources: list[Rows], weights: list[float]) -> list[Rows]:
    for rows, weight in zip(sources, weights, strict=True):
        if weight and not len(rows):
            raise ValueError(f"{rows.name} has a weight but no training rows. Give it 0, or text.")
    chosen = mixture(list(map(len, sources)), weights)
    return [rows.at(indices, weights) for rows, indices in zip(sources, chosen, strict=True)]


def _write(folder: Path, tables: Iterable[pa.Table]) -> None:
    tables = iter(tables)
    first = next(tables)
    with pa.ipc.new_stream(folder / _ROWS, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _load(folder: Path) -> datasets.Dataset:
    return datasets.Dataset.from_file(str(folder / _ROWS))
