"""Writes the files of scores, and never loses one that is there."""

from __future__ import annotations

import json
import os
from itertools import count
from pathlib import Path
from typing import Any

from ..arguments import Job
from . import files
from .record import Record, checkpoints


def save_scores(job: Job, results: dict[str, Any]) -> Path | None:
    """Write the results of a run that only evaluates, and keep any that are there.

    Returns their file, on the ranks that write.
    """
    if not job.training.should_save:
        return None
    folder, text = Path(job.training.output_dir), results_text(results)
    names = (folder / files.FURTHER_RESULTS.format(number) for number in count(1))
    spare = next(path for path in names if not os.path.lexists(path))
    own, combined = folder / "eval_results.json", folder / files.ALL_RESULTS
    earlier = [path.read_bytes() if path.exists() else None for path in (own, combined)]
    # An earlier evaluation leaves two equal files. Anything else is a training run's or the user's.
    if earlier[0] != earlier[1] or checkpoints(folder) or (folder / files.WORKSPACE).exists():
        spare.write_text(text)
        is_runs = earlier[1] and combined.name in Record.read(folder).names
        if is_runs and "eval_loss" not in json.loads(combined.read_bytes()):  # it has no scores yet
            add_results(combined, results)
        return spare
    if own.exists():
        own.rename(spare)
    for path in (own, combined):
        path.write_text(text)
    return own


def add_results(file: Path, results: dict[str, Any]) -> None:
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    file.write_text(results_text(earlier | results))


def results_text(results: dict[str, Any]) -> str:
    return json.dumps(results, indent=4, sort_keys=True)
