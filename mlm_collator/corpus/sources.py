"""Files, folders, saved datasets and Hub datasets -> sources of texts, or of tokenized rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import datasets

from ..batches.reading import by_row
from . import builtin
from .copies.keys import copy_key
from .readers import files
from .readers.column_choice import choose
from .readers.formats import FORMATS
from .readers.reading import SAMPLE, Reading
from .readers.records import Record
from .readers.sequences import notation
from .readers.text_column import TextColumns

_VALIDATION_SPLITS = ("validation", "valid", "dev")
CHARACTERS_PER_TOKEN = 4
_SHARD_SIZE = 2**28  # what a Hub stream's shard is taken to hold, since it does not say


class Part(Protocol):
    """Something to read from its start. It yields texts, or the rows of tokenized data."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """In bytes, roughly."""

    def split(self, size: int) -> Sequence[Part]:
        """The same records in parts of about `size`, as far as reading can start there."""

    def __iter__(self) -> Iterator[Any]: ...


@dataclass(frozen=True)
class Table:
    """Rows of a dataset: one column's texts or, with no column, the rows whole."""

    name: str
    dataset: datasets.Dataset
    column: TextColumns | None
    reading: Reading
    rows: range
    size: int

    @classmethod
    def of(cls, name: str, dataset: datasets.Dataset, reading: Reading) -> Table:
        column = _column(name, dataset.column_names, _opening(dataset), reading)
        shown = dataset.with_format(None, columns=column and column.needs(dataset.column_names))
        return cls(name, shown, column, reading, range(len(dataset)), dataset.data.nbytes)

    def split(self, size: int) -> list[Table]:
        step = max(len(self.rows) * size // max(self.size, 1), 1)
        spans = [self.rows[at : at + step] for at in range(0, len(self.rows), step)]
        return [replace(self, rows=s, size=self.size * len(s) // len(self.rows)) for s in spans]

    def __iter__(self) -> Iterator[Any]:
        batches = (self.dataset[at : min(at + 256, self.rows.stop)] for at in self.rows[::256])
        return _read(self, batches)


@dataclass(frozen=True)
class Shard:
    """One of the shards of a `datasets` stream."""

    name: str
    stream: datasets.IterableDataset
    index: int
    column: TextColumns | None
    reading: Reading
    size: int = _SHARD_SIZE

    def split(self, size: int) -> list[Shard]:
        return [self]

    def __iter__(self) -> Iterator[Any]:
        # In a loader's worker, plain iteration would share the shard out once more.
        return _read(self, self.stream.shard(self.stream.num_shards, self.index).iter(256))


@dataclass(frozen=True)
class Sifted:
    """A part of text, less the copies of some texts."""

    part: Part
    unwanted: frozenset[int]  # by their `copy_key`

    @property
    def name(self) -> str:
        return self.part.name

    @property
    def size(self) -> int:
        return self.part.size

    def split(self, size: int) -> list[Sifted]:
        return [Sifted(piece, self.unwanted) for piece in self.part.split(size)]

    def __iter__(self) -> Iterator[str]:
        return (text for text in self.part if copy_key(text) not in self.unwanted)


@dataclass(frozen=True)
class Opening:
    """The start of a part: its first records, which have about `size` characters."""

    part: Part
    size: int

    @property
    def name(self) -> str:
        return self.part.name

    def split(self, size: int) -> list[Opening]:
        return [self]

    def __iter__(self) -> Iterator[Any]:
        left = self.size
        for record in self.part:
            yield record
            left -= characters(record)
            if left <= 0:
                return


def characters(record: str | Record) -> int:
    """Those of a text, or about those that a tokenized row stands for."""
    if isinstance(record, str):
        return len(record)
    return CHARACTERS_PER_TOKEN * len(record["input_ids"])


def column_name(part: Part) -> str | None:
    if isinstance(part, Sifted):
        return column_name(part.part)
    if isinstance(part, files.File):
        return part.column_name
    column = getattr(part, "column", None)
    return "input_ids" if column is None else column.name


def _read(part: Table | Shard, batches: Iterable[dict[str, list[Any]]]) -> Iterator[Any]:
    rows = chain.from_iterable(map(by_row, batches))
    return rows if part.column is None else part.column.read(part.name, rows, part.reading)


def _opening(dataset: datasets.Dataset) -> list[Record]:
    """The first rows, with no picture or sound decoded."""
    return list(dataset.data.table.slice(0, SAMPLE).to_pylist())


def _column(
    name: str, names: list[str], start: list[Record], reading: Reading
) -> TextColumns | None:
    """None if a dataset's rows are to be taken as they are, since they have `input_ids`."""
    named = {*reading.columns} & {*names}
    asks_for_other = bool(named - {"input_ids"})
    if reading.ids and "input_ids" in names and not asks_for_other:
        return None
    return choose(name, start or [dict.fromkeys(names, "")], reading)


def _holds_ids(name: str, names: list[str], start: list[Record], reading: Reading) -> bool:
    column = _column(name, names, start, replace(reading, ids=True))
    return column is None or column.holds_ids


@dataclass(frozen=True)
class Source:
    """What one path or name stands for. Each has its own weight, held-out rows and score."""

    name: str
    parts: tuple[Part, ...]
    paths: tuple[Path, ...] = ()  # the files behind it
    description: str = ""  # with their content, all that decides the records
    is_tokenized: bool = False
    piece_sizes: tuple[int, int] = (2**17, 2**24)  # the fewest and the most bytes

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.parts)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def saved(self) -> list[datasets.Dataset] | None:
        """Its tokenized rows as they were saved, unless some must first be read."""
        saved = [p.dataset for p in self.parts if isinstance(p, Table) and p.column is None]
        return saved if len(saved) == len(self.parts) else None

    @property
    def notations(self) -> set[str | None]:
        """The tokenizer types that its files or its first texts call for. None stands for prose."""
        parts = [part.part if isinstance(part, Sifted) else part for part in self.parts]
        formats = [FORMATS[part.format] for part in parts if isinstance(part, files.File)]
        named = {each.tokenizer_type for each in formats}
        if any(named) or self.is_tokenized:
            return named
        return {notation([text[:1000] for text in islice(self, 100)])}

    @property
    def columns(self) -> list[str]:
        """The names of those that are read, as far as its first files tell."""
        found = filter(None, map(column_name, self.parts[:SAMPLE]))
        return list(dict.fromkeys(found))

    def without(self, unwanted: frozenset[int], identity: str) -> Source:
        if self.is_tokenized:
            return self
        parts = tuple(Sifted(part, unwanted) for part in self.parts)
        return replace(self, parts=parts, description=f"{self.description} without {identity}")

    def pieces(self) -> list[Part]:
        """The parts, cut small enough to shuffle and to share out, yet few enough to list."""
        smallest, largest = self.piece_sizes
        size = min(max(self.size // 4096, smallest), largest)
        return [piece for part in self.parts for piece in part.split(size)]


class Sources(NamedTuple):
    train: list[Source]
    validation: list[Source]


def from_builtin(reading: Reading) -> Sources:
    name, texts = "Python's documentation", builtin.paragraphs()
    table = Table.of(name, datasets.Dataset.from_dict({"text": texts}), reading)
    return Sources([Source(name, (table,), description="\n".join(texts))], [])


def from_paths(
    paths: Sequence[Path],
    reading: Reading,
    ignore: files.Ignore = None,
    *,
    validation: bool = False,
) -> Sources:
    """A source for each path. A saved `DatasetDict` gives its validation split too."""
    wanted = _VALIDATION_SPLITS if validation else ("train",)
    for path in filter(_has_splits, paths):
        if _split(path, wanted) is None:
            raise ValueError(
                f"{path} has no {wanted[0]} split. Name the folder of one that it has."
            )
    main = _sources({str(path): _split(path, wanted) or path for path in paths}, reading, ignore)
    if validation:
        return Sources([], main)
    held_out = {str(path): split for path in paths if (split := _split(path, _VALIDATION_SPLITS))}
    by_name = {source.name: source for source in main}
    return Sources([by_name[str(path)] for path in paths], _sources(held_out, reading))


def saved_texts(path: Path, reading: Reading) -> Table:
    return Table.of(str(path), datasets.load_from_disk(path), reading)


def is_saved(path: Path) -> bool:
    return _has_splits(path) or files.is_saved_dataset(path)


def _has_splits(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file()


def _split(path: Path, names: tuple[str, ...]) -> Path | None:
    """In a saved `DatasetDict`, the folder of the first of these splits that it has."""
    folders = (path / name for name in names if _has_splits(path))
    return next(filter(Path.is_dir, folders), None)


def _sources(paths: dict[str, Path], reading: Reading, ignore: files.Ignore = None) -> list[Source]:
    found = {name: files.find(path, reading, ignore) for name, path in paths.items()}
    everything = list(chain.from_iterable(found.values()))
    saved = {path: datasets.load_from_disk(path) for path in everything if path.is_dir()}

    def holds_ids(path: Path) -> bool:
        if path in saved:
            return _holds_ids(str(path), saved[path].column_names, _opening(saved[path]), reading)
        column = files.File(path, reading).column
        return column is None or column.holds_ids  # an empty file goes with any other

    reading = replace(reading, ids=all(map(holds_ids, everything)))

    def source(name: str, own: list[Path]) -> Source:
        parts: list[Part] = []
        behind: list[Path] = []
        for path in own:
            if path in saved:
                parts.append(Table.of(str(path), saved[path], reading))
                behind += _files(saved[path])
            else:
                parts.append(files.File(path, reading))
                behind.append(path)
        endings = [[ending.lower() for ending in path.suffixes[-2:]] for path in own]
        description = f"({reading.description}, {endings})"
        return Source(name, tuple(parts), tuple(behind), description, reading.ids)

    sources = [source(*item) for item in found.items()]
    if sources and next(chain.from_iterable(sources), None) is None:
        raise ValueError(f"There is no text in {', '.join(paths)}. Check the path.")
    return sources


def _files(dataset: datasets.Dataset) -> list[Path]:
    return [Path(file["filename"]) for file in dataset.cache_files]


def from_hub(name: str, /, reading: Reading, *, needs_train: bool, **loading: Any) -> Sources:
    """`loading` is for `datasets.load_dataset`."""
    splits = datasets.load_dataset(name, **loading)
    validation = next((split for split in _VALIDATION_SPLITS if split in splits), None)
    if "train" not in splits and (validation is None or needs_train):
        raise ValueError(f"{name} has no train split, only {list(splits)}.")

    def source(split: str) -> Source:
        dataset = splits[split]
        is_whole = isinstance(dataset, datasets.Dataset)
        start = _opening(dataset) if is_whole else list(islice(dataset, SAMPLE))
        # A stream may learn its columns only from its rows.
        names = dataset.column_names or [key for row in start[:1] for key in row]
        own = replace(reading, ids=_holds_ids(name, names, start, reading))
        if is_whole:
            table = Table.of(name, dataset, own)
            return Source(name, (table,), tuple(_files(dataset)), own.description, own.ids)
        column = _column(name, names, start, own)
        shards = [Shard(name, dataset, at, column, own) for at in range(dataset.num_shards)]
        opening = [row.get(column.paths[0][0] if column else "input_ids") for row in start]
        description = f"({own.description}, {len(shards)}, {opening})"
        return Source(name, tuple(shards), (), description, own.ids)

    train = [source("train")] if "train" in splits else []
    return Sources(train, [source(validation)] if validation else [])


def thinned(sources: Sequence[Source], weights: Sequence[float] | None, size: int) -> list[Source]:
    """The sources with about `size` characters in all, which come from all over each."""
    shares, thin = weights or [source.size for source in sources], []
    for source, share in zip(sources, shares, strict=True):
        # However small a source is, its script must be in the sample.
        allowance = size * max(share / sum(shares), 0.1 / len(sources))
        pieces = source.pieces()
        pieces = pieces[:: math.ceil(source.size / allowance / 64) or 1]  # opening one has a cost
        fraction = allowance / max(sum(piece.size for piece in pieces), 1)
        parts = tuple(Opening(piece, math.ceil(piece.size * fraction)) for piece in pieces)
        thin.append(replace(source, parts=parts, description=f"{source.description} {allowance}"))
    return thin


def sample(sources: Sequence[Source], weights: Sequence[float] | None, size: int) -> Iterator[str]:
    """The texts of the `thinned` sources."""
    return chain.from_iterable(thinned(sources, weights, size))
