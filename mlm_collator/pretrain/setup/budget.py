"""Measures the training rows as the model will get them, and turns `--max_tokens` into steps."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from transformers import TrainingArguments
from transformers.trainer_utils import has_length

from ...collators.base import Collator
from ...fast.batch_layout import BatchLayout
from ...ragged import Array

_ROWS_FOR_A_MEAN = 16384  # enough for 2%, even where lengths vary by more than their mean
_ROWS_FOR_LENGTHS = 1024
_BATCH_SIZE = 64


def mean_tokens(rows: Any, collator: Collator) -> float:
    """The tokens in the average row, without its padding."""
    counts = [each.real.sum(1) for each in _sampled_batches(rows, collator, _ROWS_FOR_A_MEAN)]
    return float(np.concatenate(counts).mean())


def sequence_lengths(rows: Any, collator: Collator) -> Array:
    """Those in a sample of packed rows."""
    batches = _sampled_batches(rows, collator, _ROWS_FOR_LENGTHS)
    return np.concatenate([np.diff(each.sequences.bounds) for each in batches if each.sequences])


def _sampled_batches(rows: Any, collator: Collator, count: int) -> Iterator[BatchLayout]:
    if has_length(rows):
        places = np.random.default_rng(0).choice(len(rows), min(count, len(rows)), replace=False)
        batches = rows.select(np.sort(places), keep_in_memory=True).iter(_BATCH_SIZE)
    else:
        stream = islice(copy.copy(rows), count)
        batches = iter(lambda: list(islice(stream, _BATCH_SIZE)), [])
    return map(BatchLayout.of, map(collator.fixed(), batches))


def steps_for(wanted_rows: float, rows: Any, args: TrainingArguments) -> int:
    """The steps that train on so many rows. The last step of each epoch may be a short one."""
    batch_rows = args.train_batch_size * args.world_size
    step_rows = batch_rows * args.gradient_accumulation_steps
    if not has_length(rows):
        return round(wanted_rows / step_rows)
    rounded = math.floor if args.dataloader_drop_last else math.ceil
    batches = rounded(len(rows) / batch_rows)
    are_batches_full = args.dataloader_drop_last or args.world_size > 1
    epochs, rest = divmod(wanted_rows, batches * batch_rows if are_batches_full else len(rows))
    epoch_steps = math.ceil(batches / args.gradient_accumulation_steps)
    return int(epochs) * epoch_steps + round(rest / step_rows)
