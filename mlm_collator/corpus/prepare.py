"""Tokenizes sources into training and validation rows, which are cached and memory-mapped."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from ..batches.packing import WINDOW
from ..ragged import Array
from ..vocabulary import Vocabulary
from ..workers import in_parallel
from .cache import Cache
from .census import Census, Tally, check_unknown
from .chunking import RowFormat, Tokenized
from .copies.overlap import Search, Verdict
from .copies.scored import HeldOut
from .copies.sketch import EMPTY, Sketch, entries_of
from .copies.windows import Windows, window_length
from .readers.reading import Reading
from .selection import (
    Corpus,
    RowSelection,
    allotted,
    concatenated,
    fair_shares,
    mixture,
    select,
    spread,
)
from .sources import Source, Sources, Table
from .split import NO_SPLIT, Split, first_rows, held_out_rows, stretches
from .stream import Pool, RowStream
from .texts import Texts

_ROWS, _FILES, _CENSUS, _OVERLAP = "rows.arrow", "files.json", "census.npz", "overlap.npz"
_SIDES = "train.arrow", "held_out.arrow"
# A mixture's epoch may have so many rows, or so many times its distinct rows.
_LONGEST_EPOCH, _MOST_REPEATS = 2**20, 16
# Of a default split, so many tokens are scored, in at least so many rows. That gives the loss to
# within about 0.03 nats. They come in runs of rows, which are long enough to tell copies in.
_SCORED_TOKENS, _SCORED_ROWS, _RUN_TOKENS = 2**19, 500, 512


@dataclass(frozen=True)
class SourceRows:
    """Rows of one source, with a key that stands for their content."""

    name: str
    dataset: datasets.Dataset
    key: object
    sizes: Array  # how many of the source's rows each of its files gave
    file: Path | None = None  # that holds just these rows, beside a file of where each text ends

    def __len__(self) -> int:
        return len(self.dataset)

    def at(self, indices: Array, *how: object) -> SourceRows:
        return replace(self, dataset=select(self.dataset, indices), key=(self.key, *how), file=None)

    def tables(self) -> Iterator[pa.Table]:
        return map(pa.Table.combine_chunks, self.dataset.with_format("arrow").iter(WINDOW))

    def texts(self) -> Iterator[Texts]:
        """A part at a time. The file is read and not mapped, so it leaves nothing in memory."""
        if self.file is None or not len(self):
            yield from map(Texts.of_rows, self.tables())
            return
        ends, start = np.memmap(_ends_file(self.file), np.int64, "r"), 0
        with pa.OSFile(str(self.file)) as file:
            for batch in pa.ipc.open_stream(file):
                rows = Texts.of_rows(pa.table(batch))
                end = start + rows.sizes.sum()
                own = ends[slice(*ends.searchsorted([start, end], "right"))]
                yield rows._replace(sizes=np.diff(own, prepend=start))
                start = end

    def sample(self, count: int, run: int) -> Texts:
        """So many rows from all over, in runs of about `run`."""
        is_chosen, parts = np.zeros(len(self), bool), []
        is_chosen[stretches(len(self), min(count, len(self)), run)] = True
        for part in self.texts():
            own, is_chosen = np.split(is_chosen, [len(part.rows)])
            parts.append(part.in_rows(own))
        return Texts.joined(parts)


class Window(NamedTuple):
    """Pieces of text from one side of the split, which are tokenized together."""

    side: int  # 1 if they are held out
    files: list[int]  # the file that each piece comes from
    pieces: list[str]
    unread: list[int]  # the characters that were dropped from the end of each long text


class Counted(NamedTuple):
    unknown: dict[str, dict[str, tuple[int, int]]]  # (unknown, all) tokens by source and file
    tallies: dict[str, Tally]  # by content, so that a file that is named twice counts once


@dataclass(frozen=True)
class Preparation:
    layout: RowFormat
    vocabulary: Vocabulary
    cache: Cache
    workers: int = 1
    quiet: bool = False
    seed: int = 0

    def corpus(self, sources: Sources, selection: RowSelection, *, evaluates: bool) -> Corpus:
        """Tokenize both sides of the split, pack, apply the limits and mix."""
        counted = Counted({}, {})
        sides = [self._tokenized(source, selection.split, counted) for source in sources.train]
        train = [rows for rows, _ in sides]
        held_out = [rows for _, rows in sides]
        given = []
        if evaluates:
            given = [self._tokenized(source, NO_SPLIT, counted)[0] for source in sources.validation]
        check_unknown(counted.unknown)
        tally = Tally.total(counted.tallies.values())
        if selection.first_rows:
            train, given = _split_first_rows(train, selection.first_rows)
        elif sources.validation and (count := sum(map(len, held_out))):
            warnings.warn(
                f"Leaving {count:,} row(s) out of training, as the validation data has their text.",
                stacklevel=2,
            )

        finished = self._finished(train, selection.max_train)
        candidates = (given or held_out) if evaluates else []
        held, is_sample = self._candidates(candidates, selection.max_validation, whole=bool(given))
        found = None
        trained: list[Sketch] = []
        if train:  # packed rows no longer tell where a text ends
            searched = train if self.layout.kind == "packed" else finished
            weights = selection.weights or [1] * len(train)
            searched = list(compress(searched, weights))
            key = [rows.key for rows in candidates], [len(own.rows) for own in held.texts]
            found, *trained = self._search(held, key, searched, tally)
        new, left_out = held.new(found, selection)
        scored = new.scored(selection.max_validation, left_out, is_sample=is_sample)

        censuses = [self._census(rows) for rows in finished]
        shown = finished or candidates
        first = {rows.name: rows.dataset[0]["input_ids"] for rows in shown if len(rows)}
        mixed, sizes = self._mixed(finished, selection)
        repeats = [size / max(each.rows, 1) for size, each in zip(sizes, censuses, strict=True)]
        counts = np.dot(repeats, [each.counts for each in censuses]) if train else None
        return Corpus(mixed, counts, censuses, first, tally, trained, scored)

    def _candidates(
        self, sources: list[SourceRows], limit: int | None, *, whole: bool
    ) -> tuple[HeldOut, bool]:
        """The held-out texts to test, and whether they are only a sample of them."""
        sizes = list(map(len, sources))
        tokens = sum(int(self._census(rows).counts.sum()) for rows in sources)
        row_size = max(tokens / max(sum(sizes), 1), 1)
        wanted = max(_SCORED_TOKENS / row_size, _SCORED_ROWS)
        if limit is not None:  # twice as many, as some may be copies
            to_a_row = self.layout.length / row_size if self.layout.kind == "packed" else 1
            wanted = max(wanted, 2 * limit * to_a_row)
        elif whole:
            wanted = sum(sizes)
        counts, run = allotted(math.ceil(wanted), sizes), math.ceil(_RUN_TOKENS / row_size)
        texts = [rows.sample(count, run) for rows, count in zip(sources, counts, strict=True)]
        held_out = HeldOut([rows.name for rows in sources], texts, self.layout, self.vocabulary)
        return held_out, sum(len(own.rows) for own in texts) < sum(sizes)

    def _search(
        self, held_out: HeldOut, key: object, train: list[SourceRows], tally: Tally
    ) -> tuple[Verdict, Sketch]:
        """What the training rows have of the held-out texts, and a sketch of those rows."""
        counted = [self._census(rows).counts for rows in train]
        length = window_length(counted, self.vocabulary, tally.width)
        hashed = partial(Windows.of, length=length, codes=self.layout.codes)
        windows = hashed(held_out.ids())

        def scan(folder: Path) -> None:
            search, sketch = Search(windows), Sketch(length)
            for part in chain.from_iterable(rows.texts() for rows in train):
                training = hashed(part.ids(self.vocabulary))
                search.scan(training)
                sketch.add(training)
            np.savez(folder / _OVERLAP, search.counts, sketch.entries[sketch.entries != EMPTY])

        key = key, [rows.key for rows in train], self.layout.identity(), length
        with np.load(self.cache.entry("overlap", key, scan) / _OVERLAP) as saved:
            counts, lowest = saved.values()
        return Verdict.of(windows, counts), Sketch(length, entries_of(lowest))

    def _mixed(self, sources: list[SourceRows], selection: RowSelection) -> tuple[Any, list[float]]:
        """The training rows, and how many each source gives."""
        sizes: list[Any] = list(map(len, sources))
        if weights := list(selection.weights or ()):
            for rows, weight in zip(sources, weights, strict=True):
                if weight and not len(rows):
                    raise ValueError(
                        f"{rows.name} has a weight but no training rows. Give it 0, or text."
                    )
            distinct, sizes = sum(sizes), mixture(sizes, weights)
            # Such an epoch's order alone would fill the memory, so draw the rows as a stream does.
            longest = max(_LONGEST_EPOCH, _MOST_REPEATS * distinct)
            if sum(sizes) > longest:
                shares = [distinct * weight / sum(weights) for weight in weights]
                return RowStream(list(map(self._pool, sources)), weights), shares
            pairs = zip(sources, sizes, strict=True)
            sources = [rows.at(spread(len(rows), size), weights) for rows, size in pairs]
        return concatenated([(rows.name, rows.dataset) for rows in sources])[0], sizes

    def _pool(self, rows: SourceRows) -> Pool:
        table = Table.of(rows.name, rows.dataset, Reading(ids=True))
        as_they_are = RowFormat(self.layout.tokenizer, "lines", self.layout.length)
        return Pool(rows.name, Source(rows.name, (table,)).pieces(), as_they_are, seed=self.seed)

    def _tokenized(self, source: Source, split: Split, counted: Counted) -> list[SourceRows]:
        """A source's training and held-out rows."""
        content = self.cache.identity(source)
        if source.is_tokenized:
            saved = source.saved or [self._converted(source)]
            sizes = np.array([len(part) for part in saved])
            rows = SourceRows(source.name, datasets.concatenate_datasets(saved), content, sizes)
            unknown = {source.name: self._census(rows).unknown(self.vocabulary)}
            held_out = self._held_out(source, split)
            sides = [rows.at(np.flatnonzero(held_out == s), split.identity, s) for s in (0, 1)]
        else:
            key = content, self.layout.identity(), split.identity
            entry = self.cache.entry("tokenized", key, partial(self._tokenize, source, split))
            by_file, tally = json.loads((entry / _FILES).read_text())
            counted.tallies[content] = Tally(*tally)
            counted.tallies[content].check(source.name)
            *rows_by_side, unknown_tokens, all_tokens = np.array(by_file)
            names = [part.name for part in source.parts]
            unknown = dict(zip(names, zip(unknown_tokens, all_tokens, strict=True), strict=True))
            sides = []
            for side, sizes in zip(_SIDES, rows_by_side, strict=True):
                path = entry / side
                sides.append(SourceRows(source.name, _load(path), (key, side), sizes, path))
        counted.unknown[source.name] = unknown
        return sides

    def _converted(self, source: Source) -> datasets.Dataset:
        """The token ids of files, as a dataset in the cache."""

        def tables() -> Iterator[pa.Table]:
            rows = iter(source)
            try:
                first = pa.Table.from_pylist(list(islice(rows, WINDOW)))
                yield first
                while window := list(islice(rows, WINDOW)):
                    yield pa.Table.from_pylist(window, first.schema)
            except pa.ArrowException as error:
                raise ValueError(
                    f"A column of {source.name} changes its type between rows ({error})."
                ) from None

        key = self.cache.identity(source)
        return _load(self.cache.entry("ids", key, lambda to: _write(to, tables())) / _ROWS)

    def _held_out(self, source: Source, split: Split) -> Array:
        def mark(folder: Path) -> None:
            np.save(folder / "rows", held_out_rows(source, split))

        key = self.cache.identity(source), split.identity
        return np.load(self.cache.entry("held_out", key, mark) / "rows.npy")

    def _tokenize(self, source: Source, split: Split, folder: Path) -> None:
        # For each file: its training rows, held-out rows, unknown tokens and tokens.
        totals, tally = np.zeros((4, len(source.parts)), np.int64), Tally()
        bar = self._bar(f"Tokenizing {source.name}", total=source.size, unit="B", unit_scale=True)
        schema = self.layout.tokenize([]).rows.schema
        work = partial(_tokenize_window, self.layout)
        with bar, ExitStack() as files:
            writers = [files.enter_context(pa.ipc.new_stream(folder / n, schema)) for n in _SIDES]
            ends = [files.enter_context(_ends_file(folder / n).open("wb")) for n in _SIDES]
            written = [0, 0]  # tokens
            windows = _windows(source, self.layout, split)
            for side, origins, size, own, done in in_parallel(work, windows, self.workers):
                np.add.at(totals[side], origins[done.origins], 1)
                np.add.at(totals[2], origins, done.unknown)
                np.add.at(totals[3], origins, done.tokens)
                tally = Tally.total([tally, own])
                writers[side].write_table(done.rows)
                ends[side].write((written[side] + done.text_sizes.cumsum(dtype=np.int64)).data)
                written[side] += int(done.text_sizes.sum())
                bar.update(size)  # past the total of a compressed file, it only counts
            bar.total = bar.n
        (folder / _FILES).write_text(json.dumps([totals.tolist(), tally]))

    def _finished(self, sources: list[SourceRows], limit: int | None) -> list[SourceRows]:
        """Packed, and cut to `limit`: the first rows of a single file, as in run_mlm.py."""
        if self.layout.kind == "packed":
            sources = [self._packed(rows) if len(rows) else rows for rows in sources]
        if limit is None:
            return sources
        limited = []
        for rows, count in zip(sources, fair_shares(limit, list(map(len, sources))), strict=True):
            indices = spread(len(rows), count) if len(rows.sizes) > 1 else np.arange(count)
            limited.append(rows.at(indices, count))
        return limited

    def _packed(self, rows: SourceRows) -> SourceRows:
        def pack(folder: Path) -> None:
            tables = in_parallel(self.layout.pack, rows.tables(), self.workers)
            total = math.ceil(len(rows) / WINDOW)
            _write(folder, self._bar(f"Packing {rows.name}", tables, total=total, unit=" windows"))

        key = rows.key, self.layout.identity(), self.layout.length, self.vocabulary.pad_id
        packed = _load(self.cache.entry("packed", key, pack) / _ROWS)
        return replace(rows, dataset=packed, key=key, file=None)

    def _census(self, rows: SourceRows) -> Census:
        def count(folder: Path) -> None:
            tables = (part.rows for part in rows.texts())
            np.savez(folder / _CENSUS, *Census.of(tables, self.vocabulary))

        entry = self.cache.entry("census", (rows.key, self.vocabulary.size), count)
        with np.load(entry / _CENSUS) as saved:
            counts, longest, number = saved.values()
        return Census(counts, int(longest), int(number))

    def _bar(self, label: str, items: Iterable[pa.Table] | None = None, **style: object) -> tqdm:
        return tqdm(items, label, disable=self.quiet, dynamic_ncols=True, **style)


def _windows(source: Source, layout: RowFormat, split: Split) -> Iterator[Window]:
    filling = [Window(side, [], [], []) for side in (0, 1)]
    for number, part in enumerate(source.parts):
        for text in part:
            for piece in layout.pieces(text):
                window = filling[1 if split.holds_out(piece) else 0]
                window.files.append(number)
                window.pieces.append(piece)
                if len(text) > len(piece):
                    window.unread.append(layout.unread(text))
                if len(window.pieces) == WINDOW:
                    yield window
                    filling[window.side] = Window(window.side, [], [], [])
    yield from (window for window in filling if window.pieces)


def _tokenize_window(layout: RowFormat, window: Window) -> tuple[int, Array, int, Tally, Tokenized]:
    size = sum(len(piece.encode()) for piece in window.pieces)
    done = layout.tokenize(window.pieces)
    tally = Tally.of(window.pieces, done, sum(window.unread))
    return window.side, np.array(window.files), size, tally, done


def _split_first_rows(
    sources: list[SourceRows], percentage: float
) -> tuple[list[SourceRows], list[SourceRows]]:
    train, validation = [], []
    for rows in sources:
        held_out, how = first_rows(rows.sizes, percentage), (percentage, len(rows.sizes))
        train.append(rows.at(np.flatnonzero(~held_out), "train", how))
        validation.append(rows.at(np.flatnonzero(held_out), "validation", how))
    return train, validation


def _write(folder: Path, tables: Iterable[pa.Table]) -> None:
    tables = iter(tables)
    first = next(tables)
    with pa.ipc.new_stream(folder / _ROWS, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _ends_file(rows_file: Path) -> Path:
    return rows_file.with_suffix(".text_ends")


def _load(path: Path) -> datasets.Dataset:
    return datasets.Dataset.from_file(str(path))
