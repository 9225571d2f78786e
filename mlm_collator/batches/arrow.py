"""Batches read straight from a dataset's Arrow buffers, with no Python list in between."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from .. import compat, kernel
from ..columns import NO_WORD
from ..ragged import Array, Ragged
from .reading import Column, ColumnBatch, read_column


def fast_dataset(dataset: datasets.Dataset) -> FastDataset:
    """Wrap a dataset so that a DataLoader hands `MLMCollator` its batches as Arrow slices.

    The batches are the same as without it. Only the rows of each batch are ever copied.

    Args:
        dataset: A tokenized `datasets.Dataset` with no transform.

    Returns:
        A map-style torch dataset of the same rows.

    >>> from datasets import Dataset
    >>> from torch.utils.data import DataLoader
    >>> from mlm_collator import MLMCollator
    >>> rows = fast_dataset(Dataset.from_dict({"input_ids": [[5, 6, 7], [8, 9]]}))
    >>> collator = MLMCollator.from_ids(vocab_size=10, pad_token_id=0, mask_token_id=1)
    >>> next(iter(DataLoader(rows, 2, collate_fn=collator)))["attention_mask"].tolist()
    [[1, 1, 1], [1, 1, 0]]
    """
    if isinstance(dataset, FastDataset):
        return dataset
    if not isinstance(dataset, datasets.Dataset):
        raise TypeError(
            f"fast_dataset takes a datasets.Dataset, got {type(dataset).__name__}. Pick one split "
            "of a DatasetDict; a stream or a list goes to the collator as it is."
        )
    if not is_plain(dataset):
        raise ValueError(
            "fast_dataset would skip this dataset's transform. Apply it with map, or remove it "
            "with dataset.with_format(None)."
        )
    return FastDataset(dataset)


def is_plain(dataset: Any) -> bool:
    """Whether `dataset` is a `datasets.Dataset` whose rows are just what its Arrow table holds."""
    return type(dataset) is datasets.Dataset and dataset.format["type"] != "custom"


class FastDataset(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, dataset: datasets.Dataset) -> None:
        self.dataset = dataset
        shown = dataset.format["columns"]
        everything = dataset.format["output_all_columns"]
        self.column_names = [name for name in dataset.column_names if everything or name in shown]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> ArrowBatch:
        size = len(self)
        if not -size <= min(indices) <= max(indices) < size:
            raise IndexError(f"The dataset has {size} rows, but {indices} were asked for.")
        rows = np.asarray(indices, np.int64)
        rows = rows % size if self._table_rows is None else self._table_rows[rows]
        return ArrowBatch(self._reader, rows)

    @cached_property
    def _reader(self) -> TableReader:
        return TableReader(self.dataset.data.table.select(self.column_names))

    @cached_property
    def _table_rows(self) -> Array | None:
        """Shuffling, filtering and selecting leave the table alone, and note these row numbers."""
        mapping = compat.row_mapping(self.dataset)
        return None if mapping is None else mapping.column(0).to_numpy().view(np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return FastDataset, (self.dataset,)  # a worker maps the files again


class ArrowBatch(ColumnBatch):
    """`MLMCollator` takes this as columns. To any other collator it is the usual list of rows."""

    def __init__(self, reader: TableReader, rows: Array) -> None:
        self._reader, self._rows = reader, rows

    def columns(self) -> dict[str, Column]:
        return self._reader.columns(self._rows)

    def unread_columns(self) -> dict[str, Any]:
        return self._reader.unread_columns(self._rows)

    @cached_property
    def _dicts(self) -> list[dict[str, Any]]:
        return self._reader.dicts(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._dicts[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._dicts,)  # the rows, and not the table behind them


class TableReader:
    """Gathers rows from a table in any number of chunks. Arrow's own `take` would join them all."""

    def __init__(self, table: pa.Table) -> None:
        self._names = table.column_names
        self._chunks = [chunk for chunk in table.to_batches() if len(chunk)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        self._views = {name: _Views(self._chunks, name) for name in self._names}

    def columns(self, rows: Array) -> dict[str, Column]:
        places = self._places(rows)
        return {name: self._column(name, places) for name in self._names}

    def unread_columns(self, rows: Array) -> dict[str, Any]:
        chunks, places = self._locate(rows)
        return {
            name: kernel.compiled.arrow_rows(views, chunks, places, NO_WORD)
            or self._cells(name, self._places(rows))
            for name, views in self._views.items()
        }

    def dicts(self, rows: Array) -> list[dict[str, Any]]:
        return [self._chunks[chunk].slice(at, 1).to_pylist()[0] for chunk, at in self._places(rows)]

    def _locate(self, rows: Array) -> tuple[Array, Array]:
        """Each row's chunk, and its place in that."""
        chunks = self._starts[1:].searchsorted(rows, "right")
        return chunks, rows - self._starts.take(chunks)

    def _places(self, rows: Array) -> list[tuple[int, int]]:
        chunks, places = self._locate(rows)
        return list(zip(chunks.tolist(), places.tolist(), strict=True))

    def _column(self, name: str, places: list[tuple[int, int]]) -> Column:
        views, parts = self._views[name], []
        for chunk, at in places:
            values, offsets, validity = views[chunk]
            if values is None or offsets is None or validity:
                return read_column(name, self._cells(name, places))
            parts.append(values[offsets[at] : offsets[at + 1]])
        joined = np.frombuffer(b"".join(parts), parts[0].format)
        return Ragged.of_sizes(np.fromiter(map(len, parts), np.int64, len(parts)), joined)

    def _cells(self, name: str, places: list[tuple[int, int]]) -> list[Any]:
        views, numbers = self._views[name], []
        for chunk, at in places:
            values, offsets, _ = views[chunk]
            if values is None or offsets is not None:
                break
            numbers.append(values[at])
        else:
            return numbers
        columns = {chunk: self._chunks[chunk][name] for chunk in dict(places)}
        return [columns[chunk][at].as_py() for chunk, at in places]


# A chunk's column in place, as memoryviews, which cost less to index and slice than arrays.
_View = tuple[
    memoryview | None,  # the values, if they are numbers
    memoryview | None,  # the rows' offsets, unless each row is one value
    tuple[memoryview, int] | None,  # if values are missing, Arrow's bitmap and its first bit
]


def _view(rows: pa.Array, may_have_gaps: bool) -> _View:
    if isinstance(rows.type, pa.FixedSizeListType):
        bounds = np.arange(rows.offset, rows.offset + len(rows) + 1) * rows.type.list_size
        values, offsets = rows.values, memoryview(bounds)
    elif isinstance(rows.type, pa.ListType | pa.LargeListType):
        values, offsets = rows.values, memoryview(rows.offsets.to_numpy())
    else:
        values, offsets = rows, None
    numbers = pa.types.is_integer(values.type) or values.type in (pa.float32(), pa.float64())
    if not numbers or rows.null_count:
        return None, None, None
    if not values.null_count:
        return memoryview(values.to_numpy()), offsets, None
    if not (may_have_gaps and offsets and pa.types.is_signed_integer(values.type)):
        return None, None, None
    bitmap, buffer = values.buffers()
    filled = pa.Array.from_buffers(values.type, len(values), [None, buffer], offset=values.offset)
    return memoryview(filled.to_numpy()), offsets, (memoryview(bitmap), values.offset)


class _Views(dict[int, _View]):
    """Chunk number -> a column's view, made at first use."""

    def __init__(self, chunks: list[pa.RecordBatch], name: str) -> None:
        self._chunks, self._name = chunks, name

    def __missing__(self, chunk: int) -> _View:
        view = self[chunk] = _view(self._chunks[chunk][self._name], self._name == "word_ids")
        return view


def table_batch(table: pa.Table) -> ArrowBatch:
    return ArrowBatch(TableReader(table), np.arange(len(table)))


def list_array(values: Array, bounds: Array) -> pa.ListArray:
    """Flat values of shape (tokens, ...) -> an Arrow column with the rows that `bounds` mark."""
    items = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return pa.ListArray.from_arrays(bounds.astype(np.int32), items)
