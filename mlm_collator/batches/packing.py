"""Several sequences to a row, so that no compute goes to padding.

Sequences are packed best-fit decreasing within windows of the dataset. That keeps time linear and
memory flat, at the cost of about one underfilled row in each window.
"""

from __future__ import annotations

import warnings
from bisect import bisect_left, insort
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import datasets
import numpy as np
import pyarrow as pa

from ..checks import integer
from ..columns import MAX_ROW_LENGTH, PACKED
from ..ragged import Array, Ragged
from .arrow import list_array, table_batch
from .reading import read, sort_columns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Rows = TypeVar("Rows", datasets.Dataset, datasets.IterableDataset, datasets.DatasetDict)

WINDOW = 4096  # sequences packed together


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts before and after a sequence."""

    opening: list[int]
    closing: list[int]

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Frame:
        # One that has no unknown token may fail on a word that it lacks.
        probe = "a" if tokenizer.unk_token else tokenizer.mask_token or "a"
        encoded = tokenizer(probe, return_special_tokens_mask=True)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        text = [index for index, special in enumerate(added) if not special]
        return cls(ids[: text[0]], ids[text[-1] + 1 :]) if text else cls(ids[:1], ids[1:])

    def room(self, max_length: int) -> int:
        """The tokens of text that fit in a sequence."""
        room = max_length - len(self.opening) - len(self.closing)
        if room < 1:
            raise ValueError(f"A length of {max_length} leaves no room beside the special tokens.")
        return room


def pack_dataset(
    dataset: Rows, max_length: int, tokenizer: PreTrainedTokenizerBase | None = None
) -> Rows:
    """Pack a tokenized dataset into rows of at most `max_length` tokens, losing none.

    Columns with a value for each token are packed too, and the rest are dropped.

    Args:
        dataset: A `datasets` dataset, a stream or a dict of either.
        max_length: The most tokens in a row. A longer sequence is split.
        tokenizer: Tells which special tokens each piece of a split sequence repeats.

    Returns:
        The same kind of dataset. Its `position_ids` count from 0 in each sequence, and its
        `packed` column tells the collator and `fast_model` to keep those sequences apart.

    >>> from datasets import Dataset
    >>> pack_dataset(Dataset.from_dict({"input_ids": [[5, 6, 7], [8, 9]]}), 8)[0]
    {'input_ids': [5, 6, 7, 8, 9], 'position_ids': [0, 1, 2, 0, 1], 'packed': True}
    """
    if isinstance(dataset, dict):
        packed = {name: pack_dataset(part, max_length, tokenizer) for name, part in dataset.items()}
        return type(dataset)(packed)
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        raise TypeError(
            f"pack_dataset takes a datasets dataset, got {type(dataset).__name__}. "
            "Dataset.from_list makes one from a list of rows."
        )
    settings = {
        "max_length": integer("max_length", max_length, 1, MAX_ROW_LENGTH),
        "frame": None if tokenizer is None else Frame.of(tokenizer),
        "pad_id": None if tokenizer is None else _unambiguous_pad_id(tokenizer),
    }
    return map_tables(dataset, _pack, **settings)


def map_tables(dataset: Any, function: Any, **arguments: Any) -> Any:
    """Replace each window of a dataset or a stream, as an Arrow table, by `function` of it."""
    mapped = dataset.with_format("arrow").map(
        function, fn_kwargs=arguments, batched=True, batch_size=WINDOW
    )
    return mapped.with_format(None)


def _unambiguous_pad_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    return None if tokenizer.pad_token_id == tokenizer.eos_token_id else tokenizer.pad_token_id


def _pack(table: pa.Table, max_length: int, frame: Frame | None, pad_id: int | None) -> pa.Table:
    per_token, unpacked, per_row = sort_columns(read(table_batch(table)))
    ids = per_token["input_ids"]
    real = np.flatnonzero(per_token.get("attention_mask", ids != pad_id))
    bounds = unpacked.subset(real).bounds
    if "position_ids" in per_token:  # packed before
        restarts = np.union1d(bounds, np.flatnonzero(per_token["position_ids"][real] == 0))
        if PACKED not in per_row and len(restarts) > len(np.unique(bounds)):
            warnings.warn(
                "These position_ids restart within a row, so each part is packed as a sequence of "
                "its own. To keep a row together, remove that column first.",
                stacklevel=1,
            )
        bounds = restarts

    sequences = [
        piece
        for sequence in np.split(real, bounds[1:-1])
        for piece in _split(sequence, ids, max_length, frame)
    ]
    rows = best_fit_decreasing([len(sequence) for sequence in sequences], max_length)
    ordered = [sequences[index] for row in rows for index in row]
    tokens = np.concatenate(ordered) if ordered else np.empty(0, np.int64)
    in_order = Ragged.of_sizes(np.array([len(sequence) for sequence in ordered], np.int64))
    row_bounds = in_order.bounds[np.cumsum([0, *map(len, rows)])]

    packed = {name: values[tokens] for name, values in per_token.items()}
    packed["position_ids"] = in_order.ranks.astype(np.int32)
    columns = {name: list_array(values, row_bounds) for name, values in packed.items()}
    return pa.table(columns | {PACKED: np.ones(len(rows), bool)})


def _split(sequence: Array, ids: Array, max_length: int, frame: Frame | None) -> list[Array]:
    """A sequence's token indices -> those of its pieces, each framed as the sequence was."""
    if len(sequence) <= max_length:
        return [sequence] if len(sequence) else []
    if frame is None:
        raise ValueError(
            f"A sequence has {len(sequence)} tokens, more than max_length={max_length}. Pass "
            "tokenizer= so that it can be split into well-formed pieces."
        )
    start, end = len(frame.opening), len(sequence) - len(frame.closing)
    if ids[sequence[:start]].tolist() != frame.opening:
        start = 0
    if ids[sequence[end:]].tolist() != frame.closing:
        end = len(sequence)
    opening, text, closing = np.split(sequence, [start, end])
    room = frame.room(max_length)
    return [
        np.concatenate([opening, text[at : at + room], closing]) for at in range(0, len(text), room)
    ]


def best_fit_decreasing(sizes: list[int], capacity: int) -> list[list[int]]:
    """Place each item, largest first, in the fullest row that has room. Returns rows of indices."""
    rows: list[list[int]] = []
    open_rows: defaultdict[int, list[list[int]]] = defaultdict(list)  # by their free space
    spaces: list[int] = []  # the free spaces that some row has, ascending
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        at = bisect_left(spaces, sizes[index])
        if at == len(spaces):
            space = capacity
            row: list[int] = []
            rows.append(row)
        else:
            space = spaces[at]
            row = open_rows[space].pop()
            if not open_rows[space]:
                del spaces[at]
        row.append(index)
        space -= sizes[index]
        if not open_rows[space]:
            insort(spaces, space)
        open_rows[space].append(row)
    return rows
