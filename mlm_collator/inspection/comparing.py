"""Several models on the same fixed masks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from tqdm.auto import tqdm

from ..checks import integer
from ..columns import IGNORE_INDEX, MAX_ROW_LENGTH
from ..models.fast import unwrapped
from ..models.loading import load_masked_lm, own_tokenizer
from ..models.positions import position_limit
from ..vocabulary import spelled
from .differences import ModelComparison
from .examples import as_rows
from .measuring import Ledger, Measurement
from .predicting import check_ids_fit, predicting

if TYPE_CHECKING:
    from ..collators.mlm import MLMCollator

_USE_SCORE = (
    "Losses per token cannot be compared across tokenizers. Use score with each model's own, and "
    "compare pseudo_perplexity_per_word."
)


def compare(
    models: Mapping[str, Any],
    collator: MLMCollator,
    examples: Any,
    *,
    seeds: int = 3,
    batch_size: int = 16,
    progress: bool = True,
) -> ModelComparison:
    """Measure models on the same masks, and say whether they differ by more than chance.

    Args:
        models: Two or more, by name. Each is a model, or a folder or Hub name to load when its turn
            comes. The first is the one that the others are held against.
        collator: An `MLMCollator` or `DiffusionCollator` with the tokenizer that they all share.
        examples: Rows, lists of ids, a dataset, a dict of columns, or texts, which are truncated.
        seeds: How many fixed masks each example gets.
        batch_size: The examples in a batch. It has no effect on the result.
        progress: Show a progress bar, if the work takes more than a moment.

    Returns:
        A report that prints and plots. `report[name]` has a model's `loss` and `accuracy`,
        `report.differences[name]` has them less the first model's, and `report.verdict` is a
        sentence.

    >>> from transformers import BertConfig, BertForMaskedLM
    >>> from mlm_collator import MLMCollator
    >>> model = BertForMaskedLM(BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1))
    >>> collator = MLMCollator.from_ids(vocab_size=50, pad_token_id=0, mask_token_id=1)
    >>> rows = [list(range(start, start + 20)) for start in range(2, 12)]
    >>> compare({"a": model, "b": model}, collator, rows).verdict
    'There is no clear difference between a and b.'
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ValueError('compare takes two or more models by name: {"before": a, "after": b}.')
    if not (getattr(collator, "keeps_positions", False) and collator.options.mlm):
        raise TypeError("compare needs an MLMCollator that masks, or a DiffusionCollator.")
    seeds, batch_size = integer("seeds", seeds, 1), integer("batch_size", batch_size, 1)
    _check_tokenizers(models, collator)
    rows = as_rows(examples, collator.tokenizer)

    measurements = {}
    for name, given in models.items():
        model = given if isinstance(given, nn.Module) else load_masked_lm(os.fspath(given))
        check_ids_fit(model, collator.vocabulary.size - 1, str(name))
        _check_length(model, rows, collator, str(name))
        batches = tqdm(
            _batches(collator, rows, seeds, batch_size),
            f"Measuring {name}",
            seeds * -(-len(rows) // batch_size),
            disable=not progress,
            delay=1,
        )
        measurements[str(name)] = _measure(model, batches)
    return ModelComparison(measurements, seeds, partial(spelled, collator.tokenizer))


def _batches(
    collator: MLMCollator, rows: list[Any], seeds: int, size: int
) -> Iterator[dict[str, Any]]:
    for seed in range(seeds):
        fixed = collator.fixed(seed)
        fixed.label_pad, fixed.return_tensors = IGNORE_INDEX, "pt"
        for at in range(0, len(rows), size):
            batch = fixed(rows[at : at + size])
            if (batch["labels"] != IGNORE_INDEX).any():
                yield {name: values for name, values in batch.items() if torch.is_tensor(values)}


def _check_length(model: nn.Module, rows: list[Any], collator: MLMCollator, name: str) -> None:
    plain = (row["input_ids"] if isinstance(row, dict) else row for row in rows if not _packed(row))
    longest = min(max(map(len, plain), default=0), collator.max_length or MAX_ROW_LENGTH)
    if longest > (limit := position_limit(model) or longest):
        raise ValueError(
            f"{name} takes {limit:,} tokens, and an example has {longest:,}. Set max_length."
        )


def _packed(row: Any) -> bool:
    return isinstance(row, dict) and "position_ids" in row


def _measure(model: nn.Module, batches: Any) -> Measurement:
    ledger = Ledger()
    with predicting(model) as predict:
        for batch in batches:
            ledger.add(Measurement.of_batch(batch, *predict(batch)))
    if not ledger.parts:
        raise ValueError("No example got a target, so there is nothing to compare.")
    return Measurement.joined(ledger.parts)


def _check_tokenizers(models: Mapping[str, Any], collator: MLMCollator) -> None:
    """By the tokenizer that was saved with each model, and failing that by its number of ids."""
    size, tokenizer = collator.vocabulary.size, collator.tokenizer
    vocabulary = None if tokenizer is None else tokenizer.get_vocab()
    ids, unverified = {}, False
    for name, given in models.items():
        is_loaded = isinstance(given, nn.Module)
        config = getattr(unwrapped(given), "config", None) if is_loaded else None
        source = getattr(config, "name_or_path", "") if is_loaded else os.fspath(given)
        own = own_tokenizer(source) if source and vocabulary else None
        if known := getattr(config, "vocab_size", None):
            ids[name] = known
        if own is None or vocabulary is None:
            fits, unverified = ids.get(name, size) >= size, True
        else:  # tokens may have been added since it was loaded
            fits = own.get_vocab().items() <= vocabulary.items() and ids.get(name, len(own)) >= size
        if not fits:
            raise ValueError(f"{name} has another tokenizer than the collator. {_USE_SCORE}")
    if unverified and len(set(ids.values())) > 1:
        sizes = ", ".join(f"{name} {count:,}" for name, count in ids.items())
        raise ValueError(f"The models' vocabularies differ in size ({sizes}). {_USE_SCORE}")
