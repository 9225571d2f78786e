"""Initialise a new model from token co-occurrence counts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from ...batches.arrow import fast_dataset, is_plain
from ...batches.reading import by_row, to_numpy
from ...calling import forked_generators
from ...collators.base import Collator
from ...columns import packed_sequences
from ...ragged import Array, Ragged
from . import attention_init
from .cooccurrence import Counts

SAMPLE_TOKENS = 2**22
# Tuned for the masked loss of a tiny BERT on English Wikipedia. See docs/guides/from_scratch.md.
_SCALE = 0.14  # the standard deviation of the embeddings, at a width of 128
_NOISE = 0.1  # tells apart the tokens whose contexts are the same
_PREDICTION = 4.5  # the gain with which the first layer passes on what the neighbours predict
_LATER = 0.5  # scales the later layers' attention down, so that they do not drown that
_CONFIDENCE = 0.5  # of the logits. At 1 it is so sure that it starts no better than frequencies.


def start_from_counts(model: Any, collator: Collator, examples: Any) -> Any:
    """Set a new model's weights from its training text, as `train.py` does.

    The embeddings start from the tokens' co-occurrence counts. Each attention head starts at one
    neighbour, and in the first layer passes on what that neighbour predicts. The output starts at
    the tokens' frequencies. It stays a plain transformers model. Whatever it had learnt is lost.

    Args:
        model: A new BERT, RoBERTa, XLM-R or ModernBERT with its masked-LM head.
        collator: The one that it will train with.
        examples: The training rows: a dataset, a stream, a list or a dict of columns. About four
            million tokens are counted, from all over a dataset or from the start of a stream.

    Returns:
        The same object.

    >>> from transformers import BertConfig, BertForMaskedLM
    >>> from mlm_collator import MLMCollator
    >>> model = BertForMaskedLM(BertConfig(vocab_size=9, hidden_size=48, num_hidden_layers=1))
    >>> collator = MLMCollator.from_ids(vocab_size=9, pad_token_id=0, mask_token_id=1)
    >>> model = start_from_counts(model, collator, [[2, 3, 5], [2, 4, 5], [6, 7, 8]])
    >>> three, four, seven = model.get_input_embeddings().weight[[3, 4, 7]]
    >>> bool(three.dist(four) < three.dist(seven) / 2)
    True
    """
    if not attention_init.is_known(model):
        raise ValueError(
            "start_from_counts knows transformers' BERT, RoBERTa, XLM-R and ModernBERT, and not "
            f"{type(model).__name__}. Call it before wrapping the model."
        )
    vocabulary, embeddings = collator.vocabulary, model.config.vocab_size
    if vocabulary.size > embeddings:
        raise ValueError(f"The collator has {vocabulary.size:,} ids, and the model {embeddings:,}.")
    sequences = sample(examples, collator, SAMPLE_TOKENS)
    if not len(sequences.values):
        raise ValueError("The examples hold no tokens to count.")
    counts = np.bincount(sequences.values, minlength=vocabulary.size)
    start_from_sample(model, sequences, log_frequencies(counts, collator))
    return model


def log_frequencies(counts: Array, collator: Collator) -> Tensor:
    """The log probability of each id as a target, with one added to every count."""
    smoothed = np.where(collator.plan.maskable, counts, 0) + 1.0
    return torch.from_numpy(np.log(smoothed / smoothed.sum())).float()


@torch.no_grad()
def start_from_sample(model: Any, sequences: Ragged, frequencies: Tensor) -> None:
    head, gain = attention_init.head(model)
    width = model.config.hidden_size
    free = slice(attention_init.reserved_dimensions(model), width)
    size = width - free.start
    scale = _SCALE * min(128 / width, 1) ** 0.5
    if not size:  # one narrow head, whose positions take every dimension
        attention_init.start_locally(model, frequencies)
        return
    counts = Counts(sequences)
    vectors = counts.vectors(size) * size**0.5
    with forked_generators(model.device):
        table = model.get_input_embeddings().weight.normal_(std=scale)
        known = torch.from_numpy(counts.ids).to(table.device)
        table[:, : free.start] = 0
        table[known, free] = _NOISE * table[known, free] + (scale * vectors).to(table)
        attention_init.look_at_neighbours(model, scale)
    model.get_output_embeddings().weight.copy_(table)  # if it is not that very table
    attention_init.start_at_frequencies(model, frequencies)
    head += torch.eye(width).to(head)  # so that what the layers pass on reaches the output
    gain.fill_(_CONFIDENCE)

    first, *later = attention_init.attentions(model)
    for layer in later:
        layer.output.mul_(_LATER)
    for number, (value, output) in enumerate(zip(first.value, first.output, strict=True)):
        reads, strengths, writes = torch.linalg.svd(
            counts.predictor(vectors, attention_init.offset_of(number))
        )
        rank = min(len(value), size)
        value[:rank] = F.pad(reads.T[:rank], (free.start, 0))
        output[:rank] = F.pad(_PREDICTION * (strengths[:, None] * writes)[:rank], (free.start, 0))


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
        examples = list(by_row(examples))
    if isinstance(examples, IterableDataset) or not hasattr(examples, "__len__"):
        rows = iter(examples)
        while batch := list(islice(rows, _BATCH)):
            yield batch
        return
    if is_plain(examples):
        examples = fast_dataset(examples)
    # Each batch spans the whole dataset, so the sample does wherever it is cut off.
    count = math.ceil(len(examples) / _BATCH)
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
