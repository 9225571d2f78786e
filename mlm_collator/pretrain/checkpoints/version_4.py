"""Saves that tell less of their training text: of format 4 or earlier, or from the Hub."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ...corpus.cache import digest
from ...corpus.copies.sketch import EMPTY, Sketch, entries_of
from ...corpus.split import Split
from .record import CORPUS, VALIDATION, Record, split_name

TRAINED = "trained.npy"  # the lowest hashes of the windows of 32 ids. A stream left it empty.
_LENGTH, _SIZE = 32, 4096


def sketch(folder: Path, record: Record, split: Split | None) -> Sketch:
    """That sample as a sketch of today's, in which each window stands in one text."""
    held_out = _held_out(record, split)
    if not (folder / TRAINED).exists() or not len(lowest := np.load(folder / TRAINED)):
        return Sketch.of_nothing_known(held_out)
    hashes = (lowest >> np.uint64(1)).astype(np.int64)
    ceiling = int(hashes[-1]) if len(hashes) == _SIZE else EMPTY
    entries = entries_of((hashes | 15) - 1, ceiling | 15)
    return Sketch(_LENGTH, entries, held_out=held_out, has_short_texts=False, has_codes=False)


def _held_out(record: Record, split: Split | None) -> str:
    if split is not None:
        return split_name(split, record.settings.get("sample_by", "line"))
    validation = record.contents.get(VALIDATION, "")
    if validation == digest([]):  # with no file of keys, the record still names the split
        return record.held_out or ""
    return "" if validation == record.contents.get(CORPUS) else validation
