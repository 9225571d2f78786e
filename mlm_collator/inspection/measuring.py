"""How a model did on masked examples, kept by example and by token so that two can be paired."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..batches.reading import to_numpy
from ..columns import IGNORE_INDEX, LOSS_WEIGHTS
from ..ragged import Array
from .intervals import Interval, mean_per_token


@dataclass(frozen=True, eq=False)
class Sums:
    """For each of the ascending `keys`, sums over its targets."""

    keys: Array
    targets: Array  # or the sum of their loss weights
    losses: Array
    correct: Array

    @classmethod
    def by_key(cls, keys: Array, *columns: Array) -> Sums:
        distinct, owners = np.unique(keys, return_inverse=True)
        return cls(distinct, *(np.bincount(owners, each, len(distinct)) for each in columns))

    @classmethod
    def joined(cls, parts: Iterable[Sums]) -> Sums:
        return cls.by_key(
            *map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True))
        )

    def has_the_targets_of(self, other: Sums) -> bool:
        return np.array_equal(self.keys, other.keys) and np.array_equal(self.targets, other.targets)


@dataclass(frozen=True, eq=False)
class Measurement:
    """An example is known by its tokens. Its order, its rank and its copies then cannot matter."""

    examples: Sums
    tokens: Sums

    @classmethod
    def of_batch(
        cls, batch: Mapping[str, Any], losses: Any, guesses: Any, *, in_place: bool = True
    ) -> Measurement:
        """`losses` and `guesses` have a value for each target of the masked batch.

        If its labels are not `in_place`, an example is known by its masked inputs.
        """
        shown, labels = to_numpy(batch["input_ids"]), to_numpy(batch["labels"])
        scored = labels != IGNORE_INDEX
        originals = (np.where(scored, labels, shown) if in_place else shown).astype(np.int64)
        mask = batch.get("attention_mask", ())
        real = to_numpy(mask) != 0 if np.shape(mask) == shown.shape else np.ones(shown.shape, bool)
        keys = np.array([_key(row[kept]) for row, kept in zip(originals, real, strict=True)])
        wanted = labels[scored]
        weights = to_numpy(batch.get(LOSS_WEIGHTS, scored))[scored].astype(float)
        columns = weights, weights * to_numpy(losses), weights * (to_numpy(guesses) == wanted)
        return cls(Sums.by_key(keys[scored.nonzero()[0]], *columns), Sums.by_key(wanted, *columns))

    @classmethod
    def joined(cls, parts: Iterable[Measurement]) -> Measurement:
        examples, tokens = zip(*((part.examples, part.tokens) for part in parts), strict=True)
        return cls(Sums.joined(examples), Sums.joined(tokens))

    @cached_property
    def loss(self) -> Interval:
        """The mean cross-entropy at the targets, in nats."""
        return mean_per_token(self.examples.losses, self.examples.targets)

    @cached_property
    def accuracy(self) -> Interval:
        return mean_per_token(self.examples.correct, self.examples.targets)

    def pairs_with(self, other: Measurement) -> bool:
        return self.examples.has_the_targets_of(other.examples) and self.tokens.has_the_targets_of(
            other.tokens
        )

    def save(self, path: Path) -> None:
        parts = asdict(self).items()
        np.savez(path, **{f"{by}.{name}": sums[name] for by, sums in parts for name in sums})

    @classmethod
    def load(cls, path: Path) -> Measurement:
        with np.load(path) as saved:
            arrays = list(saved.values())
        return cls(Sums(*arrays[:4]), Sums(*arrays[4:]))


class Ledger:
    """Adds up measurements, in memory that grows with the examples and not with the targets."""

    def __init__(self) -> None:
        self.parts: list[Measurement] = []
        self._loose = 0  # the parts that have not been joined

    def add(self, part: Measurement) -> None:
        self.parts.append(part)
        self._loose += 1
        if self._loose == 256:
            self.parts[-self._loose :] = [Measurement.joined(self.parts[-self._loose :])]
            self._loose = 0


def _key(ids: Array) -> np.int64:
    return np.frombuffer(hashlib.blake2b(ids.tobytes(), digest_size=8).digest(), "<i8")[0]
