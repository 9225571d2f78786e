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
    if not isinstance(examples, ColumnBatch):
        examples = by_column(examples)
    if kernel.enabled and padding.tokenizers_own is None:
        columns = examples if type(examples) is dict else examples.unread_columns()
        if (batch := _pad_usual(columns, vocabulary, padding)) is not None:
            return batch
    return general.pad(read(examples), vocabulary, padding)


def _pad_usual(
    columns: dict[str, Any], vocabulary: Vocabulary, padding: Padding
) -> dict[str, Any] | None:
    ids = _rows("input_ids", columns.get("input_ids"))
    if ids is None or not 0 < ids.longest <= (padding.max_length or MAX_ROW_LENGTH):
        return None
    width = padding.width(ids.longest)
    if vocabulary.pad_id is None and ids.shortest < width:
        return None
    layout, fillers = kernel.compiled.Layout(ids, width, padding.left), padding.fillers(vocabulary)
    if (padded_ids := layout.pad(ids, fillers["input_ids"], vocabulary.size)) is None:
        return None

    batch, per_row = {"input_ids": padded_ids}, {}
    for name, cells in columns.items():
        if name == "input_ids":
            continue
        if (rows := _rows(name, cells)) is not None:
            padded = layout.pad(rows, fillers.get(name, 0))
            if padded is None or name.startswith(OTHER_THINGS):
                return None
            batch[name] = padded
        elif name in PADDING_VALUES or not _one_value_a_row(cells, ids.count):
            return None
        elif name != "labels":  # else a classifier's, which the masking's labels replace
            per_row[name] = cells
    if "attention_mask" not in batch:
        batch["attention_mask"] = layout.attention_mask(padded_ids, vocabulary.unattended_id)
    for name, cells in per_row.items():
        batch[name] = general.stack(name, list(cells))
    return batch


def _rows(name: str, cells: Any) -> kernel.compiled.Rows | None:
    if isinstance(cells, kernel.compiled.Rows):
        return cells
    return kernel.compiled.list_rows(cells, NO_WORD if name == "word_ids" else None)


def _one_value_a_row(cells: Any, rows: int) -> bool:
    return type(cells) is list and len(cells) == rows and not is_sequence(cells[0])
