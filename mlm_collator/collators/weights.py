"""How much masking favours each position: by its token, its phrase and the batch's own column."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..columns import MASK_WEIGHTS, Batch
from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary

Key = int | tuple[int, ...]

_HEAVIEST = 1e200  # leaves room to multiply by a column, and to add up a span


class TokenWeights(Mapping[Key, float]):
    """The `token_weights` option, checked and frozen. A key is an id, or a phrase of ids."""

    def __init__(self, given: Any) -> None:
        try:
            items = given.items() if isinstance(given, Mapping) else given
            pairs = [(key, weight) for key, weight in items]
        except (TypeError, ValueError):
            raise ValueError(
                f"token_weights must map token ids to weights, got {given!r:.80}."
            ) from None
        self._weights = {_key(key): _weight(key, weight) for key, weight in pairs}

    def __getitem__(self, key: Key) -> float:
        return self._weights[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self._weights.items()))

    def __deepcopy__(self, memo: object) -> TokenWeights:
        return self

    def __repr__(self) -> str:
        return reprlib.repr(self._weights)


def _ids(key: Key) -> tuple[int, ...]:
    return key if isinstance(key, tuple) else (key,)


def _key(given: object) -> Key:
    ids = given if isinstance(given, tuple | list) else (given,)
    if not ids or not all(isinstance(each, Integral) and 0 <= int(each) < 2**31 for each in ids):
        raise ValueError(
            f"token_weights has the key {given!r:.60}, which is neither a token id nor a tuple of "
            "them. tokenizer.convert_tokens_to_ids gives the ids of tokens."
        )
    return tuple(map(int, ids)) if len(ids) > 1 else int(ids[0])


def _weight(key: object, weight: Any) -> float:
    weight = weight.item() if getattr(weight, "ndim", None) == 0 else weight
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise ValueError(
            f"token_weights gives {key!r} the weight {weight!r:.40}. A weight must be a finite "
            "number of at least 0."
        )
    return abs(float(weight))  # -0.0 too


class WeightTables:
    """`TokenWeights` for one vocabulary. The phrases form a trie, walked one level at a time."""

    def __init__(self, weights: TokenWeights, vocabulary: Vocabulary) -> None:
        vocabulary.check("token_weights", [each for key in weights for each in _ids(key)])
        unit = max(max(weights.values()) / _HEAVIEST, 1)
        self._by_id = np.full(vocabulary.size, 1 / unit)
        phrases = {}
        for key, weight in weights.items():
            if isinstance(key, tuple):
                phrases[key] = weight / unit
            else:
                self._by_id[key] = weight / unit

        # The sign marks an id that opens a phrase, which spares a second look-up of every position.
        self._by_id[vocabulary.table(phrase[0] for phrase in phrases)] *= -1
        # For each length from 2: the ascending edges (parent << 32 | id), and the weight of the
        # phrase that each one ends, or NaN. A node's number is its edge's index, or its first id.
        self._levels: list[tuple[Array, Array]] = []
        nodes = {phrase[:1]: phrase[0] for phrase in phrases}
        for length in range(2, max(map(len, phrases), default=0) + 1):
            prefixes = sorted({phrase[:length] for phrase in phrases if len(phrase) >= length})
            edges = [nodes[prefix[:-1]] << 32 | prefix[-1] for prefix in prefixes]
            ended = [phrases.get(prefix, np.nan) for prefix in prefixes]
            self._levels.append((np.array(edges), np.array(ended)))
            nodes = {prefix: number for number, prefix in enumerate(prefixes)}

    def look_up(self, sequences: Ragged) -> Array:
        """A weight for each of the flat ids. Where keys overlap, the longest wins."""
        ids = sequences.values
        weights = self._by_id.take(ids, mode="clip")  # they were checked, and this is faster
        if not self._levels:
            return weights
        openings = sequences.subset(np.signbit(weights).nonzero()[0])
        starts, limits = openings.values, openings.spread(sequences.bounds[1:])
        weights[starts] *= -1
        nodes = ids[starts]
        for length, (edges, ended) in enumerate(self._levels, 2):
            wanted = nodes << 32 | ids.take(starts + length - 1, mode="clip")
            nodes = edges.searchsorted(wanted)
            alive = (edges.take(nodes, mode="clip") == wanted) & (starts + length <= limits)
            starts, limits, nodes = starts[alive], limits[alive], nodes[alive]
            whole = ~np.isnan(ended[nodes])
            for offset in range(length):
                weights[starts[whole] + offset] = ended[nodes[whole]]
        return weights


def position_weights(batch: Batch, sequences: Ragged, tables: WeightTables | None) -> Array | None:
    """Flat, like `sequences`. None if nothing weighs the positions."""
    weights = None if tables is None else tables.look_up(sequences)
    if MASK_WEIGHTS not in batch:
        return weights
    column = np.asarray(batch[MASK_WEIGHTS])
    if column.shape != batch["input_ids"].shape:
        raise ValueError(f"{MASK_WEIGHTS} must have one number for each token of input_ids.")
    if not 0 <= column.min() <= column.max() < np.inf:
        is_valid = np.isfinite(column) & (column >= 0)
        raise ValueError(
            f"{MASK_WEIGHTS} holds {column[~is_valid][0]}. A weight must be at least 0, and finite "
            "in float32."
        )
    return column.ravel().astype(np.float64) if weights is None else weights * column.ravel()
