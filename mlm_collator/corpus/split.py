"""The train/validation split: which texts are held out.

A split is a test on a text's content. So a text and its copies fall on the same side, in whatever
source they stand, and the split is known before there is a tokenizer, which must not see held-out
text either. A very long text is split passage by passage, and tokenized data row by row.

    validation text is given   `by_validation`   that text, wherever else it occurs
    files or a dataset         `by_stretches`    runs of consecutive texts, from all over a source
    a stream                   `by_hash`         the texts whose hash is low enough
"""

from __future__ import annotations

import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from ..ragged import Array, Ragged
from .cache import Cache
from .chunking import Passages
from .sources import Source, Sources, Table

Item = str | dict[str, Any]  # a passage of text, or a row with `input_ids`

_FEWEST = 10  # distinct texts. A corpus with fewer is not split.
_STRETCHES = 64  # in a source, unless that makes them shorter or longer than the next line says
_STRETCH_LENGTHS = 4, 256  # texts
_CHUNK = 2**16  # keys in memory at a time


@dataclass(frozen=True)
class HashSplit:
    """Holds out the texts whose CRC-32 is in the lowest `percentage`. Checkpoints depend on it."""

    percentage: float

    @property
    def identity(self) -> str:
        return f"{self.percentage:g}%"

    def holds_out(self, item: Item) -> bool:
        if not self.percentage:
            return False
        content = item.strip() if isinstance(item, str) else str(item["input_ids"])
        return zlib.crc32(content.encode()) / 2**32 * 100 < self.percentage


@dataclass(frozen=True, eq=False)
class KeySplit:
    """Holds out the texts with these keys, which are sorted."""

    keys: Array

    @classmethod
    def load(cls, path: Path) -> KeySplit:
        return cls(np.load(path))

    def save(self, path: Path) -> None:
        np.save(path, self.keys)

    @property
    def identity(self) -> str:
        return xxh3_64_hexdigest(self.keys.data)

    def holds_out(self, item: Item) -> bool:
        keys, key = self.keys.data, _key(item)  # NumPy's own search is slow for a single value
        at = bisect_left(keys, key)
        return at < len(keys) and keys[at] == key


Split = HashSplit | KeySplit
NO_SPLIT = HashSplit(0)


class Kept(NamedTuple):
    """The split of a run whose model is trained further."""

    split: KeySplit
    percentage: float


def by_validation(sources: Sources, passages: Passages, cache: Cache) -> KeySplit:
    def keys(_: Path) -> Array:
        return np.fromiter(map(_key, _items(sources.validation, passages)), np.uint64)

    split = _cached(cache, (list(map(cache.identity, sources.validation)), passages), keys)
    if all(map(split.holds_out, _items(sources.train, passages))):
        raise ValueError(
            "Every training text is also in the validation data, so none is left to train on. Give "
            "other validation text, or drop it to have a part of the training text held out."
        )
    return split


def by_hash(sources: Sequence[Source], passages: Passages, percentage: float) -> HashSplit:
    """Reads until the stream has shown enough distinct texts, and one for each side."""
    split = HashSplit(percentage)
    distinct: set[int] = set()
    sides: set[bool] = set()
    for item in chain.from_iterable(passages.of(source) for source in sources):
        if len(distinct) < _FEWEST:
            distinct.add(_key(item))
        sides.add(split.holds_out(item))
        if len(distinct) == _FEWEST and len(sides) == 2:
            return split
    return NO_SPLIT


def by_stretches(
    sources: Sequence[Source],
    passages: Passages,
    percentage: float,
    cache: Cache,
    earlier: Kept | None = None,
) -> KeySplit:
    """Holds out `percentage` of the distinct texts, in evenly spaced stretches of each source.

    What an `earlier` run held out stays so, and only a source that is new to it gets stretches.
    """

    def keys(folder: Path) -> Array:
        distinct = _distinct_keys(sources, passages, percentage, folder)
        sizes = np.array(list(map(len, distinct)), np.int64)
        counts = shares(_held_out_count(sizes.sum(), percentage), sizes)
        held_out = [np.empty(0, np.uint64) if earlier is None else earlier.split.keys]
        for own, count in zip(distinct, counts, strict=True):
            known = own[:0] if earlier is None else _among(own, earlier.split.keys)
            if earlier is not None and len(known) == len(own) and earlier.percentage < 50:
                held_out[0] = np.setdiff1d(held_out[0], known)  # or none would be left to train on
            elif earlier is not None and len(known) >= len(own) * earlier.percentage / 200:
                continue
            if sizes.sum() >= _FEWEST:
                held_out.append(own[stretches(len(own), count)])
        return np.concatenate(held_out)

    before = earlier and (earlier.split.identity, earlier.percentage)
    return _cached(cache, (list(map(cache.identity, sources)), passages, percentage, before), keys)


def _among(keys: Array, others: Array) -> Array:
    """Those of the keys, which may be mapped from a file, that are among the others."""
    chunks = np.array_split(keys, len(keys) // (16 * _CHUNK) + 1)
    return np.concatenate([chunk[np.isin(chunk, others)] for chunk in chunks])


def _distinct_keys(
    sources: Sequence[Source], passages: Passages, percentage: float, folder: Path
) -> list[Array]:
    """For each source, the keys of the texts that first occur in it, in their order.

    A text is left out if its copies alone would exceed the held-out share. The arrays are mapped
    from temporary files in `folder`, so that memory does not grow with the corpus.
    """
    with TemporaryFile(dir=folder) as file:
        ends = []
        for source in sources:
            unread = map(_key, _items([source], passages))
            while len(chunk := np.fromiter(islice(unread, _CHUNK), np.uint64)):
                file.write(chunk.data)
            ends.append(file.tell() // chunk.itemsize)
        if not ends[-1]:
            return []
        keys = np.memmap(file, np.uint64)
    ordered, seen = (_zeros_on_disk(len(keys), dtype, folder) for dtype in (np.uint64, np.bool_))
    ordered[:] = keys
    ordered.sort()
    most_copies = max(len(keys) * percentage / 100, 1)

    def compacted(own: Array) -> Array:
        size = 0
        for at in range(0, len(own), _CHUNK):
            values, firsts = np.unique(own[at : at + _CHUNK], return_index=True)
            ranks = ordered.searchsorted(values)
            copies = ordered.searchsorted(values, "right") - ranks
            is_kept = ~seen[ranks] & (copies <= most_copies)
            new = own[at + np.sort(firsts[is_kept])]
            seen[ranks] = True
            own[size : size + len(new)] = new
            size += len(new)
        return own[:size]

    return list(map(compacted, np.split(keys, ends[:-1])))


def stretches(size: int, count: int, length: int | None = None) -> Array:
    """`count` positions below `size`, as runs of `length` amid equal parts of that range."""
    length = length or int(np.clip(count // _STRETCHES, *_STRETCH_LENGTHS))
    runs = Ragged.of_sizes(shares(count, np.ones(max(count // length, 1))))
    skipped = (np.arange(len(runs)) + 0.5) / len(runs) * (size - count)
    return runs.ranges(runs.starts + skipped.astype(np.int64))


def first_rows(sizes: Array, percentage: float) -> Array:
    """Whether each row is among the first of its file, which a migrated run holds out."""
    files = Ragged.of_sizes(sizes)
    return files.ranks < files.spread(shares(_held_out_count(sizes.sum(), percentage), sizes))


def held_out_rows(source: Source, split: Split) -> Array:
    """Whether each row of a tokenized dataset is held out."""
    return np.fromiter(map(split.holds_out, _rows(source)), bool)


def shares(total: int, sizes: Sequence[float] | Array) -> Array:
    """`total` in whole numbers, in proportion to `sizes`."""
    ends = np.rint(np.cumsum(sizes) * (total / (np.sum(sizes) or 1))).astype(np.int64)
    return np.diff(ends, prepend=0)


def _held_out_count(size: int, percentage: float) -> int:
    """At least one, if another is left to train on."""
    wanted = max(round(size * percentage / 100), 1)
    return min(wanted, max(size - 1, 0))


def _key(item: Item) -> int:
    """A 64-bit hash of the content. Checkpoints store these."""
    if isinstance(item, str):
        return xxh3_64_intdigest(item.strip().encode())
    return xxh3_64_intdigest(np.asarray(item["input_ids"], np.int32).tobytes())


def _items(sources: Iterable[Source], passages: Passages) -> Iterator[Item]:
    for source in sources:
        yield from _rows(source) if source.is_tokenized else passages.of(source)


def _rows(source: Source) -> Iterator[Item]:
    """Tokenized rows, with their ids left in Arrow where possible: Python's lists are slow."""
    for part in source.parts:
        if isinstance(part, Table) and part.column is None:
            for table in part.dataset.with_format("arrow", ["input_ids"]).iter(1024):
                yield from ({"input_ids": row.values} for row in table["input_ids"])
        else:
            yield from part


def _cached(cache: Cache, key: object, keys: Callable[[Path], Array]) -> KeySplit:
    entry = cache.entry("split", key, lambda to: KeySplit(np.unique(keys(to))).save(to / "keys"))
    return KeySplit.load(entry / "keys.npy")


def _zeros_on_disk(size: int, dtype: type, folder: Path) -> Array:
    with TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=size)
