from typing import Any

from ..batches.padding import Padding
from ..masking import Recipe, Replacements
from ..ragged import Array
from ..vocabulary import Vocabulary

class Rows: ...

def in_range(ids: object, limit: int) -> bool: ...
def by_column(examples: object) -> dict[str, list[Any]] | None: ...
def arrow_rows(views: dict[int, Any], chunks: Array, places: Array, null: int) -> Rows | None: ...
def pad(
    columns: dict[str, Any],
    vocabulary: Vocabulary,
    padding: Padding,
    longest_allowed: int,
    no_word: int,
) -> dict[str, Any] | None: ...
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
    weights: Array | None,
) -> tuple[Array, Array, Array, Array] | None: ...
def write_out(
    ids: Array, targets: Array, originals: Array, shown: Array, label_pad: int
) -> Array | None: ...
def hide_spans(
    bounds: Array,
    ids: Array,
    eligible: Array,
    rate: float,
    mean_length: float,
    salt: int,
    numbers: Array | None,
) -> tuple[Array, Array] | None: ...
def splice(
    ids: Array, real: Array, targets: Array, shown: Array, gone: int
) -> tuple[Array, Array] | None: ...
