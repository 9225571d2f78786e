"""Examples, in any of the forms that users hold them, as flat NumPy columns.

Reading Python integers is most of what a batch costs, so lists go through `bytearray` and `array`,
which are several times faster than `np.array`.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..columns import IGNORE_INDEX, MASK_WEIGHTS, NO_WORD, other_label_columns
from ..ragged import Array, Ragged

# A list or an array for each row, or else whatever was given, such as one number for each row.
Column = Ragged | list[Any]
_TEXTS_AT_ONCE = 256


class ColumnBatch(Sequence[Any]):
    """Rows whose source can provide columns without building the rows first."""

    def columns(self) -> dict[str, Column]:
        raise NotImplementedError

    def unread_columns(self) -> dict[str, Any]:
        """Each column as the kernel's `Rows`, or else as a list with a cell for each row."""
        raise NotImplementedError


def read(examples: Any) -> dict[str, Column]:
    """A list of rows, a list of id lists or a dict of columns -> columns, ids first."""
    if isinstance(examples, ColumnBatch):
        columns = examples.columns()
    else:
        columns = {name: read_column(name, rows) for name, rows in by_column(examples).items()}
    if "input_ids" not in columns:
        raise ValueError(
            f"The examples have no input_ids, only {list(columns)}. Tokenize them first, as in "
            'dataset.map(lambda batch: tokenizer(batch["text"]), batched=True).'
        )
    ids = columns["input_ids"]
    if not isinstance(ids, Ragged) or ids.values.ndim != 1 or ids.values.dtype.kind not in "iu":
        raise ValueError(_why_not_ids(ids))
    return {"input_ids": ids, **columns}


def by_column(examples: Any) -> dict[str, Any]:
    """Each column's cells, as they were given."""
    if isinstance(examples, Mapping):
        return dict(examples.items())
    rows: list[Any] = [examples] if isinstance(examples, str) else list(examples)
    if not rows or not isinstance(rows[0], Mapping):
        return {"input_ids": rows}
    try:  # if any row lacks a column, looking it up fails
        return {name: list(map(itemgetter(name), rows)) for name in max(rows, key=len)}
    except (KeyError, TypeError, IndexError):
        raise ValueError(
            f"Every example must be a dict with the same columns as the first: {list(rows[0])}."
        ) from None


def by_row(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A dict of columns -> a dict for each row."""
    for cells in zip(*columns.values(), strict=True):
        yield dict(zip(columns, cells, strict=True))


def _why_not_ids(ids: Column) -> str:
    if isinstance(ids, Ragged):
        return (
            "input_ids must hold one flat list of integers for each example, got "
            f"{ids.values.dtype} in {ids.values.ndim} dimension(s). Tokenize with no "
            "return_tensors."
        )
    if not ids:
        return "The batch is empty. Pass at least one example."
    if isinstance(ids[0], int | np.integer) or getattr(ids[0], "ndim", 1) == 0:
        return "Expected a batch of examples, got a single one. Wrap it in a list."
    got = next((row for row in ids if not is_sequence(row)), ids[0])
    return f"Expected a list of token ids for each example, got {got!r:.60}. Tokenize text first."


def read_column(name: str, rows: Any) -> Column:
    """Flat numbers if each row is a sequence of them, or else the cells as they are."""
    if getattr(rows, "ndim", 0) >= 2 and len(rows):
        block = to_numpy(rows)
        if block.dtype != object:
            bounds = np.arange(len(block) + 1) * block.shape[1]
            return Ragged(bounds, block.reshape(-1, *block.shape[2:]))

    rows = list(rows)
    are_lists = set(map(type, rows)) == {list}
    if not (are_lists or (rows and all(map(is_sequence, rows)))):
        return rows
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if name == "word_ids":
        rows = [_without_none(row) for row in rows]

    values = _flat_integers(name, rows) if are_lists else None
    if values is None:
        values = _flat_numbers(rows)
    return rows if values is None else Ragged.of_sizes(lengths, values)


def _flat_integers(name: str, rows: list[list[Any]]) -> Array | None:
    """None unless the lists hold nothing but integers."""
    if name != "input_ids":
        with suppress(TypeError, ValueError):  # masks and segment ids fit in a byte
            return np.frombuffer(b"".join(map(bytearray, rows)), np.uint8)
    for code in ("Q", "q"):  # unsigned integers are read three times as fast as signed ones
        with suppress(TypeError, OverflowError):
            integers = array(code)
            for row in rows:
                integers.fromlist(row)
            return np.frombuffer(integers, np.int64)
    return None


def _flat_numbers(rows: list[Any]) -> Array | None:
    """None unless the rows hold numbers, in items of one shape."""
    try:
        filled = [to_numpy(row) for row in rows if len(row)]
        values = np.concatenate(filled) if filled else np.empty(0, int)
    except ValueError:
        return None
    return values if values.dtype.kind in "biuf" else None


def to_numpy(values: Any) -> Array:
    return values.numpy(force=True) if hasattr(values, "detach") else np.asarray(values)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _without_none(word_ids: Any) -> Any:
    if hasattr(word_ids, "ndim"):  # `datasets` turns None into NaN in arrays and tensors
        return np.nan_to_num(to_numpy(word_ids).astype(float), nan=NO_WORD).astype(np.int64)
    return [NO_WORD if word is None else word for word in word_ids]


# The columns that must have a value for each token, and what pads them. Others are padded with 0.
PADDING_VALUES = {
    "attention_mask": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "offset_mapping": 0,
    "special_tokens_mask": 1,
    "word_ids": NO_WORD,
    MASK_WEIGHTS: 0,
}
# How transformers names inputs that count something else: entities, channels, regions or frames.
OTHER_THINGS = ("entity_", "pixel_", "visual_", "image_", "audio_", "input_features", "decoder_")


class Sorted(NamedTuple):
    per_token: dict[str, Array]  # flat
    rows: Ragged  # of tokens
    per_row: dict[str, Column]


def sort_columns(columns: dict[str, Column]) -> Sorted:
    rows = columns["input_ids"]
    assert isinstance(rows, Ragged)
    sizes = rows.sizes.tolist()
    per_token, per_row = {}, {}
    for name, column in columns.items():
        if len(column) != len(rows):
            raise ValueError(
                f"The column {name} has {len(column)} rows, but input_ids {len(rows)}."
            )
        if isinstance(column, Ragged) and _follows_tokens(name, columns, sizes):
            per_token[name] = column.values
        elif name in PADDING_VALUES or (name == "labels" and _protects(column)):
            raise ValueError(f"{name} must have one number for each token of input_ids.")
        elif name != "labels":  # else a classifier's, which the masking's labels replace
            per_row[name] = column
    return Sorted(per_token, rows, per_row)


def _follows_tokens(name: str, columns: dict[str, Any], sizes: list[int]) -> bool:
    column = columns[name]
    if column.sizes.tolist() != sizes or _counts_other_things(name, columns):
        return False
    if name == "labels":
        return column.values.ndim == 1
    # Lengths that vary together are no accident. One length may be: an image has three channels.
    return column.values.ndim == 1 or name in (*PADDING_VALUES, "bbox") or len(set(sizes)) > 1


def _counts_other_things(name: str, names: Iterable[str]) -> bool:
    """`entity_labels` are those of LUKE's entities only beside such inputs as `entity_ids`."""
    labels = other_label_columns(names)
    inputs = [each for each in names if each not in labels]
    kinds = tuple(kind for kind in OTHER_THINGS if name.startswith(kind))
    return bool(kinds) and any(each.startswith(kinds) for each in inputs)


def _protects(labels: Column) -> bool:
    """Whether labels were meant to spare some tokens, so that dropping them would lose that."""
    return isinstance(labels, Ragged) and bool((labels.values == IGNORE_INDEX).any())


def as_rows(examples: Any, tokenizer: Any) -> list[Any]:
    """The examples as plain Python, less the columns that no collator can pad."""
    if isinstance(examples, Mapping):
        examples = by_row(examples)
    rows: list[Any] = []
    for example in _tokenized([examples] if isinstance(examples, str) else examples, tokenizer):
        if isinstance(example, Mapping) and "input_ids" in example:
            rows.append({k: _plain(v) for k, v in example.items() if not isinstance(v, str)})
        elif isinstance(example, list | tuple) or getattr(example, "ndim", 0) == 1:
            rows.append(_plain(example))
        else:
            raise ValueError(
                f"Expected examples with input_ids, got {example!r:.60}. Tokenize them, or pass "
                "texts together with tokenizer=."
            )
    if not rows:
        raise ValueError("There are no examples. Pass at least one.")
    return rows


def _tokenized(examples: Iterable[Any], tokenizer: Any) -> Iterator[Any]:
    """Texts go to the tokenizer in batches, which it spreads over the cores."""
    for is_text, run in groupby(examples, lambda example: isinstance(example, str)):
        while batch := list(islice(run, _TEXTS_AT_ONCE)):
            can_tokenize = is_text and tokenizer is not None
            yield from by_row(tokenizer(batch, truncation=True)) if can_tokenize else batch


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
