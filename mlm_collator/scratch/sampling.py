"""A bounded sample of the training rows, as the model will see them before any masking."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ..batches.arrow import fast_dataset, is_plain
from ..batches.reading import to_numpy
from ..collators.base import Collator
from ..columns import packed_sequences
from ..ragged import Array, Ragged

_BATCH = 256


def sample(examples: Any, collator: Collator, tokens: int) -> Ragged:
    """Sequences of about `tokens` ids in all: from all over a dataset, or a stream's first."""
    ids, sizes, total = [np.empty(0, np.int32)], [np.empty(0, np.int64)], 0
    for rows in _batches(examples):
        sequences = _sequences(collator.pad(rows))
        collator.vocabulary.check("input_ids", sequences.values)
        ids.append(sequences.values.astype(np.int32))
        sizes.append(sequences.sizes)
        total += len(sequences.values)
        if total >= tokens:
            break
    return Ragged.of_sizes(np.concatenate(sizes), np.concatenate(ids))


def _batches(examples: Any) -> Iterator[Any]:
    if isinstance(examples, Mapping):
        if "input_ids" not in examples:
            raise ValueError(
                f"The examples have no input_ids, only {list(examples)}. Pass tokenized rows, or "
                "one split of a DatasetDict."
            )
        cells = zip(*examples.values(), strict=True)
        examples = [dict(zip(examples, row, strict=True)) for row in cells]
    if isinstance(examples, IterableDataset) or not hasattr(examples, "__len__"):
        rows = iter(examples)
        yield from iter(lambda: list(islice(rows, _BATCH)), [])
        return
    if is_plain(examples):
        examples = fast_dataset(examples)
    # Each batch spans the whole dataset, so the sample does wherever it is cut off.
    count = -(-len(examples) // _BATCH)
    for first in np.random.default_rng(0).permutation(count).tolist():
        indices = list(range(first, len(examples), count))
        if hasattr(examples, "__getitems__"):
            yield examples.__getitems__(indices)
        else:
            yield [examples[index] for index in indices]


def _sequences(padded: Mapping[str, Any]) -> Ragged:
    names = padded.keys() & {"input_ids", "attention_mask", "position_ids", "packed"}
    batch: dict[str, Array] = {name: to_numpy(padded[name]) for name in names}
    ids = batch["input_ids"]
    bounds = packed_sequences(batch) or Ragged.of_array(ids)
    real = bounds.subset(np.flatnonzero(batch["attention_mask"]))
    return Ragged(real.bounds, ids.ravel()[real.values])
