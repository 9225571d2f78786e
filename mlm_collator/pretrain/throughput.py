"""Counts the real tokens that a run trains on. It reads the host's copy of each batch."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

from ..training.batch import PreparedBatch
from . import distributed


class Throughput(TrainerCallback):
    """Every rank must call `total` and `figures` at the same points."""

    def __init__(self, earlier_tokens: int) -> None:
        self._earlier_tokens = earlier_tokens
        self.on_train_begin()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._own_tokens = 0
        self._logged_tokens, self._logged_at = self._earlier_tokens, time.perf_counter()

    def count(self, batches: Iterable[PreparedBatch]) -> None:
        self._own_tokens += sum(int(batch.layout.real.sum()) for batch in batches)

    def total(self) -> int:
        return self._earlier_tokens + sum(distributed.gather(self._own_tokens))

    def figures(self) -> dict[str, float]:
        """For a log. The speed is that since the log before, with any evaluation and save in it."""
        tokens, now = self.total(), time.perf_counter()
        speed = (tokens - self._logged_tokens) / (now - self._logged_at)
        self._logged_tokens, self._logged_at = tokens, now
        return {"tokens": tokens, "tokens_per_second": round(speed, 1)}
