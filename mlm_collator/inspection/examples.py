"""Examples in any form, as the rows that a collator takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def as_rows(examples: Any, tokenizer: Any) -> list[Any]:
    """The examples as plain Python, less the columns that no collator can pad."""
    if isinstance(examples, Mapping):
        examples = [
            dict(zip(examples, row, strict=True)) for row in zip(*examples.values(), strict=True)
        ]
    rows: list[Any] = []
    for example in [examples] if isinstance(examples, str) else examples:
        if isinstance(example, str) and tokenizer is not None:
            example = tokenizer(example, truncation=True)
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


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
