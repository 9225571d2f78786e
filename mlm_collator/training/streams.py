"""How ranks share a stream that is not dealt out: one to evaluate on, or with too few shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset


class SharedStream(IterableDataset[Any]):
    """A stream that every rank reads in full, keeping only its own batches.

    Given a `datasets` stream itself, Accelerate may deal out whole shards, with no care for ranks
    that run dry at different steps.
    """

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stream)


class EvenStream(SharedStream):
    """A shared stream, filled up to a multiple of `rows` with rows that can have no target.

    Accelerate would fill the last round by repeating rows, which an evaluation would count twice.
    """

    def __init__(self, stream: Any, rows: int) -> None:
        super().__init__(stream)
        self.rows = rows

    def __iter__(self) -> Iterator[Any]:
        count = 0
        for example in self.stream:
            row = example if isinstance(example, Mapping) else {"input_ids": example}
            none = np.zeros(len(row["input_ids"]), bool)
            count += 1
            yield {"special_tokens_mask": none, **row}
        for _ in range(-count % self.rows):
            yield {**row, "special_tokens_mask": ~none}
