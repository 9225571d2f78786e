from collections.abc import Mapping
from typing import Any

from ..masking import Recipe, Replacements
from ..ragged import Array

class Rows:
    count: int
    shortest: int
    longest: int
    floats: bool

def list_rows(cells: object, none: int | None = None) -> Rows | None: ...
def arrow_rows(views: Mapping[int, Any], places: list[tuple[int, int]]) -> Rows | None: ...

class Layout:
    def __init__(self, ids: Rows, width: int, left: bool) -> None: ...
    def pad(self, column: Rows, filler: int, limit: int = 0) -> Array | None: ...
    def attention_mask(self, padded_ids: Array, pad_id: int) -> Array: ...

def eligible(
    ids: Array,
    maskable: Array,
    attention_mask: Array | None,
    special_tokens_mask: Array | None,
    labels: Array | None,
    ignored: int,
) -> Array | None: ...
def decide(
    bounds: Array,
    ids: Array,
    eligible: Array,
    recipe: Recipe,
    replacements: Replacements,
    salt: int,
    numbers: Array | None,
    rates: Array | None,
    word_begins: Array | None,
    span_lengths: Array | None,
) -> tuple[Array, Array, Array, Array] | None: ...
