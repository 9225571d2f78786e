"""Arguments as plain Python values, or an error that names the argument."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real


def integer(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}.")
    if not least <= int(value) <= most:
        limit = f"at least {least}" if int(value) < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {limit}, got {value}.")
    return int(value)


def token_ids(name: str, values: object) -> tuple[int, ...]:
    """Any collection of ids, sorted and without repeats."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Iterable) and not isinstance(values, str):
        values = list(values)
        if all(isinstance(value, Integral) for value in values):
            return tuple(sorted(set(map(int, values))))
    raise ValueError(
        f"{name} must be a list of token ids, got {values!r:.80}. "
        "tokenizer.convert_tokens_to_ids gives the ids of tokens."
    )


def probability(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}.")
    return float(value)
