"""Refuses, before the first step, a tokenizer, a model and rows that cannot train together."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import Trainer
from transformers.trainer_utils import has_length

from ..collators.base import Collator
from ..columns import IGNORE_INDEX
from ..models.predict import check_ids_fit

_TRIED_ROWS = 512


def check_vocabulary(collator: Any, model: nn.Module) -> None:
    """Any id that masking may write must have an embedding. Those of the text are seen later."""
    if isinstance(collator, Collator):
        vocabulary = collator.vocabulary
        is_text = ~vocabulary.table([*vocabulary.special_ids, *vocabulary.unused_ids])
        highest = max(
            *np.flatnonzero(is_text)[-1:], vocabulary.mask_id or 0, vocabulary.pad_id or 0
        )
        check_ids_fit(model, int(highest))
    elif getattr(collator, "mlm", False) and hasattr(collator, "tokenizer"):  # the stock one
        check_ids_fit(model, len(collator.tokenizer) - 1)


def check_some_row_has_a_target(trainer: Trainer) -> None:
    """Call this on every rank, when the first step has none."""
    dataset = trainer.train_dataset
    if has_length(dataset) and hasattr(dataset, "__getitem__"):
        places = np.unique(np.linspace(0, len(dataset) - 1, _TRIED_ROWS).astype(int))
        rows = [dataset[place] for place in places.tolist()]
    else:
        rows = list(islice(dataset, _TRIED_ROWS))
    batches = trainer.get_test_dataloader(rows)
    targets = sum(int((batch["labels"] != IGNORE_INDEX).sum()) for batch in batches)
    if not trainer.accelerator.reduce(torch.tensor(targets, device=trainer.args.device), "sum"):
        raise ValueError(
            f"None of {len(rows):,} training rows has a target, so the loss would be 0 throughout. "
            "Check that mlm_probability is above 0, that the labels are not all -100, and that the "
            "tokenizer makes more of the text than unknown and special tokens."
        )
