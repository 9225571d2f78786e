"""Truncate and pad flat columns into a batch of NumPy arrays.

`pad` defines the result and words the errors. `pad_examples` hands the usual batch to the kernel,
which pads it straight from its lists or Arrow buffers. Usual means that no row has to be cut, and
that each column has a number for every token or one value for every row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from .. import kernel
from ..columns import IGNORE_INDEX, MAX_ROW_LENGTH, NO_WORD, other_label_columns
from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary
from .reading import (
    OTHER_THINGS,
    PADDING_VALUES,
    Column,
    ColumnBatch,
    by_column,
    is_sequence,
    read,
    read_column,
    sort_columns,
    to_numpy,
)


class Padding(NamedTuple):
    max_length: int | None = None  # longer rows are cut
    fixed_width: bool = False  # pad to `max_length`, and not to the longest row
    multiple: int | None = None
    left: bool = False
    type_id: int = 0  # what pads token_type_ids
    # A tokenizer's `pad`, if it has its own for inputs of its own, such as LUKE's entities.
    tokenizers_own: Callable[..., Mapping[str, Any]] | None = None
    other_labels: Sequence[str] = ()  # the columns that are padded as `labels` is

    def width(self, longest: int) -> int:
        check_length(longest)
        if longest == 0:
            raise ValueError("The batch is empty: no example has any token. Filter out empty rows.")
        width = self.max_length if self.fixed_width and self.max_length else longest
        multiple = self.multiple or 1
        return math.ceil(width / multiple) * multiple

    def fillers(self, vocabulary: Vocabulary) -> dict[str, int]:
        """What pads each column. Any other is padded with 0."""
        return {
            **PADDING_VALUES,
            **dict.fromkeys(("labels", *self.other_labels), IGNORE_INDEX),
            "input_ids": vocabulary.pad_id or 0,
            "token_type_ids": self.type_id,
        }

    def for_columns(self, names: Iterable[str]) -> Padding:
        other_labels = other_label_columns(names)
        return self._replace(other_labels=other_labels) if other_labels else self


def pad(columns: dict[str, Column], vocabulary: Vocabulary, padding: Padding) -> dict[str, Any]:
    """New arrays of shape (batch, length) for the token columns, with the other columns beside."""
    per_token, rows, per_row = sort_columns(columns)
    vocabulary.check("input_ids", rows.values)
    if "attention_mask" not in per_token:
        per_token["attention_mask"] = rows.values != vocabulary.unattended_id
    if padding.max_length is not None and rows.sizes.max() > padding.max_length:
        per_token, rows = _truncate(per_token, rows, padding.max_length, vocabulary)

    width = padding.width(max(rows.sizes.tolist()))
    if vocabulary.pad_id is None and rows.sizes.min() < width:
        raise ValueError(f"The rows need padding. {vocabulary.lack('pad')}")
    filled = _filled(rows, width, padding)
    fillers = padding.for_columns(per_token).fillers(vocabulary)
    batch: dict[str, Any] = {}
    for name, values in per_token.items():
        batch[name] = np.empty(filled.shape + values.shape[1:], _widened(values))
        batch[name].fill(fillers.get(name, 0))
        batch[name][filled] = values
    if padding.tokenizers_own is not None:
        per_row |= _padded_by_tokenizer(
            per_row, len(rows), padding.tokenizers_own, padding.multiple
        )
    return batch | {name: stack(name, column) for name, column in per_row.items()}


def spread_out(rows: Ragged, padding: Padding, filler: int | None) -> tuple[Array, Array]:
    """One column that needs no cutting, padded, and where its values lie."""
    filled = _filled(rows, padding.width(max(rows.sizes.max(), 1)), padding)
    padded = np.full(filled.shape, filler, np.int64)
    padded[filled] = rows.values
    return padded, filled


def _filled(rows: Ragged, width: int, padding: Padding) -> Array:
    places = np.arange(width, dtype=np.int32)
    return (places[::-1] if padding.left else places) < rows.sizes.astype(np.int32)[:, None]


def check_length(length: int) -> None:
    if length > MAX_ROW_LENGTH:
        raise ValueError(
            f"A row has {length:,} tokens, above the limit of {MAX_ROW_LENGTH:,}. Set max_length "
            "to truncate it, or split it with pack_dataset."
        )


def _truncate(
    per_token: dict[str, Array], rows: Ragged, limit: int, vocabulary: Vocabulary
) -> tuple[dict[str, Array], Ragged]:
    """Cut the rows to `limit`. A long row loses its padding first, and keeps its closing token."""
    stays = rows.spread(rows.sizes <= limit) | (per_token["attention_mask"] != 0)
    unpadded = rows.subset(np.flatnonzero(stays))
    kept = Ragged.of_sizes(np.minimum(unpadded.sizes, limit))
    heads = unpadded.values[kept.ranges(unpadded.starts)]

    cut = np.flatnonzero(unpadded.sizes > limit)
    last = unpadded.values[unpadded.bounds[cut + 1] - 1]
    closes = vocabulary.is_delimiter[per_token["input_ids"][last]]
    closed = heads.copy()
    closed[kept.bounds[cut[closes] + 1] - 1] = last[closes]
    # The closing token moves up, and takes the position of the token that it replaces.
    truncated = {name: values[closed] for name, values in per_token.items()}
    if "position_ids" in per_token:
        truncated["position_ids"] = per_token["position_ids"][heads]
    return truncated, kept


def _padded_by_tokenizer(
    per_row: dict[str, Column],
    count: int,
    own_pad: Callable[..., Mapping[str, Any]],
    multiple: int | None,
) -> dict[str, Column]:
    lists = {
        name: [row.tolist() for row in column.rows()]
        for name, column in per_row.items()
        if isinstance(column, Ragged)
    }
    padded = own_pad({"input_ids": [[0]] * count, **lists}, pad_to_multiple_of=multiple)
    names = [name for name in padded if name not in ("input_ids", *PADDING_VALUES)]
    return {name: read_column(name, padded[name]) for name in names}


def _widened(values: Array) -> type:
    return np.float32 if values.dtype.kind == "f" else np.int64


def stack(name: str, column: Column) -> Any:
    """Stack a per-row column: numbers become an array, and anything else stays a list."""
    if isinstance(column, Ragged):
        if column.sizes.min() != column.sizes.max():
            raise ValueError(
                f"The column {name} has neither one value for each token nor one length in every "
                "row, so it cannot be batched. Remove it."
            )
        values = column.values.reshape(len(column), column.sizes[0], *column.values.shape[1:])
    elif set(map(type, column)) <= {bool, int, float}:
        values = np.array(column)
    elif all(isinstance(value, Number) or getattr(value, "ndim", 1) == 0 for value in column):
        values = np.array([to_numpy(value) for value in column])
    else:
        return column
    return values.astype(_widened(values)) if values.dtype.kind in "biuf" else column


def pad_examples(examples: Any, vocabulary: Vocabulary, padding: Padding) -> dict[str, Any]:
    """`pad(read(examples))`, by the shortest way that gives the same."""
    if not kernel.enabled or padding.tokenizers_own is not None:
        return pad(read(examples), vocabulary, padding)
    columns = kernel.compiled.by_column(examples)
    if columns is None and isinstance(examples, ColumnBatch):
        columns = examples.unread_columns()
    elif columns is None:
        columns = examples = by_column(examples)  # an iterator can be read only once
    longest = padding.max_length or MAX_ROW_LENGTH
    batch = kernel.compiled.pad(columns, vocabulary, padding.for_columns(columns), longest, NO_WORD)
    if batch is None or not _add_other_columns(batch, columns):
        return pad(read(examples), vocabulary, padding)
    return batch


def _add_other_columns(batch: dict[str, Any], columns: dict[str, Any]) -> bool:
    """Add those with one value a row. False if any column needs `sort_columns` to place it."""
    for name, cells in columns.items():
        if name in batch:
            if name.startswith(OTHER_THINGS):
                return False
        elif name in PADDING_VALUES or not _one_value_a_row(cells, len(batch["input_ids"])):
            return False
        elif name != "labels":  # else a classifier's, which the masking's labels replace
            batch[name] = stack(name, list(cells))
    return True


def _one_value_a_row(cells: Any, rows: int) -> bool:
    return type(cells) is list and len(cells) == rows and not is_sequence(cells[0])
