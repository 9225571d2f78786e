"""What a run held out and what it trained on. Each save stores both, and none is published.

A resume keeps the split, and so does a new run from the saved model. Otherwise it would score text
that the model has seen.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import TrainerCallback, TrainerControl

from ...corpus.copies.sketch import EMPTY, Sketch, entries_of, slots_of
from ...corpus.split import HashSplit, KeySplit, Split
from ...corpus.stream import Sieve
from .. import distributed
from ..flags import DataArguments
from . import version_4
from .record import HELD_OUT, TRAINED, Record, checkpoints

_PARTS = 8  # in which the ranks exchange a sketch, so that none holds all of theirs at once


class History(NamedTuple):
    split: Split | None = None  # None if it held out nothing, or a validation file
    trained: Sequence[Sketch] = ()  # one for each corpus that the model was trained on
    percentage: float = DataArguments.validation_split_percentage  # that the split was made with
    first_rows: float | None = None  # of a run that holds out rows by their place in a file

    @classmethod
    def read(cls, folder: Path) -> History:
        """Of a checkpoint or a finished model. Any other folder has none."""
        record = Record.read(folder)
        if not record.files:
            return cls()
        split = _split(folder, record)
        if (folder / TRAINED).exists():
            trained = _sketches(folder / TRAINED)
        else:
            trained = [version_4.sketch(folder, record, split)]
        percentage = record.settings.get("validation_split_percentage", cls().percentage)
        return cls(split, trained, percentage, record.first_rows)

    def save(self, folder: Path) -> None:
        """A `HashSplit` is a number in the record."""
        if isinstance(self.split, KeySplit):
            self.split.save(folder / HELD_OUT)
        facts, lowest = [], []
        for sketch in self.trained:
            ceiling = int(sketch.entries.max())
            facts.append(vars(sketch) | {"entries": ceiling})
            lowest.append(sketch.entries[sketch.entries < ceiling])
        np.savez(folder / TRAINED, np.bytes_(json.dumps(facts)), *lowest)


def _split(folder: Path, record: Record) -> Split | None:
    if record.hashed_percentage:
        return HashSplit(record.hashed_percentage)
    # In format 3, a finished model left its keys to its checkpoints.
    own_checkpoints = [c.path for c in checkpoints(folder) if c.record.run == record.run]
    paths = (each / HELD_OUT for each in (folder, *own_checkpoints))
    return next((KeySplit.load(path) for path in paths if path.exists()), None)


def _sketches(path: Path) -> list[Sketch]:
    with np.load(path) as saved:
        facts, *lowest = saved.values()
    pairs = zip(json.loads(facts.item()), lowest, strict=True)
    return [Sketch(**own | {"entries": entries_of(low, own["entries"])}) for own, low in pairs]


class StreamNotes(TrainerCallback):
    """Before each save, adds what every rank has read of a stream to the run's history."""

    def __init__(self, sieve: Sieve, history: History) -> None:
        self._sieve, self._entries = sieve, history.trained[-1].entries

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        """A new model's first weights may come from the stream's start, which is read again."""
        self._sieve.entries.fill_(EMPTY)
        self._sieve.tally.zero_()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        if control.should_save or control.should_training_stop:
            self._collect()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._collect()

    def _collect(self) -> None:
        read = self._sieve.entries.numpy()
        for part in np.array_split(read[read < self._entries], _PARTS):
            lowest = np.concatenate(distributed.gather(part))
            np.minimum.at(self._entries, slots_of(lowest), lowest)

    def skipped(self) -> str:
        skipped, read = np.sum(distributed.gather(self._sieve.tally.sum(0).tolist()), axis=0)
        return f"The stream skipped {skipped:,} of the {read:,} texts read: copies of scored ones."
