"""The usual batch, which the kernel pads straight from its lists or Arrow buffers.

Usual means that no row has to be cut, and that each column has a number for every token or one
value for every row. `padding.pad` defines the result, takes any other batch, and words the errors.
"""

from __future__ import annotations

from typing import Any

from .. import kernel
from ..columns import MAX_ROW_LENGTH, NO_WORD
from ..vocabulary import Vocabulary
from . import padding as general
from .padding import Padding
from .reading import ColumnBatch, by_column, is_sequence, read
from .sorting import OTHER_THINGS, PADDING_VALUES


def pad_examples(examples: Any, vocabulary: Vocabulary, padding: Padding) -> dict[str, Any]:
    """`pad(read(examples))`, by the shortest way that gives the same."""
    if not kernel.enabled or padding.tokenizers_own is not None:
        return general.pad(read(examples), vocabulary, padding)
    if (columns := kernel.compiled.by_column(examples)) is None:
        if isinstance(examples, ColumnBatch):
            columns = examples.unread_columns()
        else:
            columns = examples = by_column(examples)  # an iterator can be read only once
    longest = padding.max_length or MAX_ROW_LENGTH
    batch = kernel.compiled.pad(columns, vocabulary, padding, longest, NO_WORD)
    if batch is None or not _add_other_columns(batch, columns):
        return general.pad(read(examples), vocabulary, padding)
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
            batch[name] = general.stack(name, list(cells))
    return True


def _one_value_a_row(cells: Any, rows: int) -> bool:
    return type(cells) is list and len(cells) == rows and not is_sequence(cells[0])
