"""Flat columns -> a truncated, padded batch of NumPy arrays."""

from __future__ import annotations

from numbers import Number
from typing import Any

import numpy as np

from ..collators.options import Options
from ..columns import IGNORE_INDEX, MAX_ROW_LENGTH
from ..ragged import Array, Groups
from ..vocabulary import Vocabulary
from .reading import NO_WORD, Column, Ragged, to_numpy

# The columns that must have a value for each token, and what pads them. Others are padded with 0.
_PADDING = {
    "attention_mask": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "offset_mapping": 0,
    "special_tokens_mask": 1,
    "labels": IGNORE_INDEX,
    "word_ids": NO_WORD,
}


def pad(
    columns: dict[str, Column],
    vocabulary: Vocabulary,
    options: Options,
    *,
    left: bool = False,
    pad_type_id: int = 0,
) -> dict[str, Any]:
    """New arrays of shape (batch, length) for the token columns, with the other columns beside."""
    per_token, lengths, per_row = split_columns(columns)
    vocabulary.check("input_ids", per_token["input_ids"])
    if "attention_mask" not in per_token:
        ids = per_token["input_ids"]
        per_token["attention_mask"] = ids != (-1 if vocabulary.pad_is_text else vocabulary.pad_id)
    longest = max(lengths.tolist())
    if options.max_length is not None and longest > options.max_length:
        kept, lengths = _truncate(per_token, lengths, options.max_length, vocabulary)
        per_token = {name: values[kept] for name, values in per_token.items()}
        longest = max(lengths.tolist())

    width = _width(longest, options)
    if vocabulary.pad_id is None and lengths.min() < width:
        raise ValueError(
            "The rows need padding, but the tokenizer has no padding token. Set one, as in "
            "tokenizer.pad_token = tokenizer.eos_token, before building the collator."
        )
    places = np.arange(width, dtype=np.int32)
    filled = (places[::-1] if left else places) < lengths.astype(np.int32)[:, None]
    padding = {**_PADDING, "input_ids": vocabulary.pad_id or 0, "token_type_ids": pad_type_id}
    batch: dict[str, Any] = {}
    for name, values in per_token.items():
        batch[name] = np.empty(filled.shape + values.shape[1:], _widened(values))
        batch[name].fill(padding.get(name, 0))
        batch[name][filled] = values
    return batch | {name: _stack(name, column) for name, column in per_row.items()}


def split_columns(columns: dict[str, Column]) -> tuple[dict[str, Array], Array, dict[str, Column]]:
    """The flat columns with a value for each token, the rows' lengths, and the other columns."""
    ids = columns["input_ids"]
    assert isinstance(ids, Ragged)
    lengths, per_token, per_row = ids.lengths.tolist(), {}, {}
    for name, column in columns.items():
        rows = len(column.lengths if isinstance(column, Ragged) else column)
        if rows != len(lengths):
            raise ValueError(f"The column {name} has {rows} rows, but input_ids {len(lengths)}.")
        if isinstance(column, Ragged) and column.lengths.tolist() == lengths:
            per_token[name] = column.values
        elif name == "labels" and not isinstance(column, Ragged):
            continue  # class labels, which the masking's labels replace
        elif name in _PADDING:
            raise ValueError(f"{name} must have one number for each token of input_ids.")
        else:
            per_row[name] = column
    return per_token, ids.lengths, per_row


def check_length(length: int) -> None:
    if length > MAX_ROW_LENGTH:
        raise ValueError(
            f"A row has {length:,} tokens, above the limit of {MAX_ROW_LENGTH:,}. Set max_length "
            "to truncate it, or split it with pack_dataset."
        )


def _width(longest: int, options: Options) -> int:
    check_length(longest)
    if longest == 0:
        raise ValueError("The batch is empty: no example has any token. Filter out empty rows.")
    width = options.max_length if options.padding == "max_length" else None
    multiple = options.pad_to_multiple_of or 1
    return -(-(width or longest) // multiple) * multiple


def _truncate(
    per_token: dict[str, Array], lengths: Array, limit: int, vocabulary: Vocabulary
) -> tuple[Array, Array]:
    """The flat indices to keep, and the new lengths. A long row loses its padding first."""
    rows = Groups.of_sizes(lengths)
    candidates = np.flatnonzero(rows.spread(lengths <= limit) | (per_token["attention_mask"] != 0))
    unpadded = rows.subset(candidates)
    kept = Groups.of_sizes(np.minimum(unpadded.sizes, limit))
    indices = candidates[kept.ranges(unpadded.starts)]

    cut = np.flatnonzero(unpadded.sizes > limit)
    last = candidates[unpadded.bounds[cut + 1] - 1]
    closes = vocabulary.is_delimiter[per_token["input_ids"][last]]
    indices[kept.bounds[cut[closes] + 1] - 1] = last[closes]
    if "position_ids" in per_token:  # the closing token moves up, so it takes that position
        positions = per_token["position_ids"] = per_token["position_ids"].copy()
        positions[last] = positions[candidates[unpadded.starts[cut] + limit - 1]]
    return indices, kept.sizes


def _widened(values: Array) -> type:
    return np.float32 if values.dtype.kind == "f" else np.int64


def _stack(name: str, column: Column) -> Any:
    """Numbers become an array. Anything else, such as the original text, stays a list."""
    if isinstance(column, Ragged):
        if column.lengths.min() != column.lengths.max():
            raise ValueError(
                f"The column {name} has neither one value for each token nor one length in every "
                "row, so it cannot be batched. Remove it."
            )
        values = column.values.reshape(len(column.lengths), -1, *column.values.shape[1:])
    elif all(isinstance(value, Number) or getattr(value, "ndim", 1) == 0 for value in column):
        values = np.array([to_numpy(value) for value in column])
    else:
        return column
    return values.astype(_widened(values)) if values.dtype.kind in "biuf" else column
