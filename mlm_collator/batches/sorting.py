"""Which columns follow the tokens, and so are padded, cut and packed along with them."""

from __future__ import annotations

from typing import NamedTuple

from ..columns import IGNORE_INDEX, MASK_WEIGHTS, NO_WORD
from ..ragged import Array, Ragged
from .reading import Column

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
    sizes, per_token, per_row = rows.sizes.tolist(), {}, {}
    for name, column in columns.items():
        if len(column) != len(rows):
            raise ValueError(
                f"The column {name} has {len(column)} rows, but input_ids {len(rows)}."
            )
        if isinstance(column, Ragged) and _follows_tokens(name, column, sizes):
            per_token[name] = column.values
        elif name in PADDING_VALUES or (name == "labels" and _protects(column)):
            raise ValueError(f"{name} must have one number for each token of input_ids.")
        elif name != "labels":  # else a classifier's, which the masking's labels replace
            per_row[name] = column
    return Sorted(per_token, rows, per_row)


def _follows_tokens(name: str, column: Ragged, sizes: list[int]) -> bool:
    if column.sizes.tolist() != sizes or name.startswith(OTHER_THINGS):
        return False
    if name == "labels":
        return column.values.ndim == 1
    # Lengths that vary together are no accident. One length may be: an image has three channels.
    return column.values.ndim == 1 or name in (*PADDING_VALUES, "bbox") or len(set(sizes)) > 1


def _protects(labels: Column) -> bool:
    """Whether labels were meant to spare some tokens, so that dropping them would lose that."""
    return isinstance(labels, Ragged) and bool((labels.values == IGNORE_INDEX).any())
