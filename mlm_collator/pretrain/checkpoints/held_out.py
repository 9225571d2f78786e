"""What a run held out and what it trained on. Each save stores both, and none is published.

A resume keeps the split, and so does a new run from the saved model. Otherwise it would score text
that the model has seen.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ...corpus.overlap import Sketch
from ...corpus.split import HashSplit, KeySplit, Split
from .record import HELD_OUT, TRAINED, Record, checkpoints


class History(NamedTuple):
    split: Split | None = None  # None if it held out nothing, or a validation file
    trained: Sketch | None = None

    @classmethod
    def read(cls, folder: Path) -> History:
        """Of a checkpoint or a finished model. Any other folder has none."""
        record = Record.read(folder)
        if not record.files:
            return cls()
        trained = Sketch.load(folder / TRAINED) if (folder / TRAINED).exists() else None
        if record.hashed_percentage:
            return cls(HashSplit(record.hashed_percentage), trained)
        # In format 3, a finished model left its keys to its checkpoints.
        own_checkpoints = [c.path for c in checkpoints(folder) if c.record.run == record.run]
        for path in (each / HELD_OUT for each in (folder, *own_checkpoints)):
            if path.exists():
                return cls(KeySplit.load(path), trained)
        return cls(None, trained)

    def save(self, folder: Path) -> None:
        """A `HashSplit` is a number in the record."""
        if isinstance(self.split, KeySplit):
            self.split.save(folder / HELD_OUT)
        if self.trained is not None:
            self.trained.save(folder / TRAINED)
