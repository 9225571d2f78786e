"""A padded batch's columns -> eligibility, sequence bounds and word boundaries -> one masking."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import numpy as np

from .. import masking
from ..columns import IGNORE_INDEX
from ..masking import Masked
from ..ragged import Array
from ..vocabulary import Spellings
from ..vocabulary.ids import Vocabulary, maskable, replacements
from .options import Options

Batch = Mapping[str, Array]

# Columns that only guide the masking. A model never sees them.
GUIDE_COLUMNS = ("special_tokens_mask", "word_ids", "offset_mapping")


class Masker:
    """Options and a vocabulary, checked against each other and turned into lookup tables."""

    def __init__(self, options: Options, vocabulary: Vocabulary, spellings: Spellings | None):
        self.options, self.vocabulary, self.spellings = options, vocabulary, spellings
        self.maskable = maskable(vocabulary, options.no_mask_tokens)
        self.label_pad = self._label_pad()
        if options.mlm:
            self.recipe = options.recipe()
            any_id = options.strategy == "labml"
            self.replacements = replacements(vocabulary, options.random_tokens, any_id=any_id)
            if options.random_replace_prob and not len(self.replacements.pool):
                raise ValueError(
                    "There is no token to draw random replacements from. Name some in "
                    "random_tokens, or set random_replace_prob=0."
                )

    def _label_pad(self) -> int:
        label = self.options.label_pad
        if isinstance(label, str):
            if self.vocabulary.pad_id is None:
                raise ValueError('label_pad="pad" needs a padding token. Set one, or keep -100.')
            return self.vocabulary.pad_id
        if 0 <= label < self.vocabulary.size and self.maskable[label]:
            raise ValueError(
                f"label_pad={label} is the id of a token that can be a target, so the labels would "
                'be ambiguous. Use -100 or "pad".'
            )
        return label

    def eligible(self, batch: Batch) -> Array:
        eligible = self.maskable.take(batch["input_ids"])
        if "attention_mask" in batch:
            eligible &= batch["attention_mask"] != 0
        if "special_tokens_mask" in batch:
            eligible &= batch["special_tokens_mask"] == 0
        if "labels" in batch:
            eligible &= batch["labels"] != IGNORE_INDEX
        return eligible

    def mask(self, batch: Batch, *, salt: int, numbered: bool) -> Masked:
        if not self.options.mlm:
            raise ValueError("This collator has mlm=False, so it masks nothing.")
        bounds = _sequence_bounds(batch)
        return masking.mask(
            batch["input_ids"].reshape(-1),
            self.eligible(batch).reshape(-1),
            bounds,
            self.recipe,
            self.replacements,
            salt=salt,
            numbered=numbered,
            word_begins=None if self.options.unit == "token" else self._word_begins(batch, bounds),
        )

    def causal_labels(self, batch: Batch) -> Array:
        ids = batch["input_ids"]
        real = batch["attention_mask"] != 0
        if not self.vocabulary.pad_is_text:
            real &= ids != self.vocabulary.pad_id
        if "labels" in batch:
            real &= batch["labels"] != IGNORE_INDEX
        return np.where(real, ids, self.label_pad)

    def _word_begins(self, batch: Batch, bounds: Array) -> Array:
        ids = batch["input_ids"].reshape(-1)
        apart = self.vocabulary.is_delimiter.take(ids)
        if "attention_mask" in batch:
            apart |= batch["attention_mask"].reshape(-1) == 0
        begins = apart.copy()
        begins[1:] |= apart[:-1]
        begins[bounds[:-1]] = True

        if "word_ids" in batch:
            words = batch["word_ids"].reshape(-1)
            begins[1:] |= (words[1:] != words[:-1]) | (words[1:] < 0)
            return begins
        if self.spellings is not None:
            return self.spellings.word_begins(ids, begins)
        problem = (
            "Word boundaries cannot be derived from this vocabulary. Give each example a word_ids "
            "column (under a stock Trainer, also set remove_unused_columns=False)."
        )
        if self.options.unit == "word":
            raise ValueError(problem)
        warnings.warn(f"{problem} Until then, spans count each token as a word.", stacklevel=2)
        return np.ones_like(begins)


def _sequence_bounds(batch: Batch) -> Array:
    """Flat bounds of the sequences: each row starts one, and so does each position 0 within it."""
    size, width = batch["input_ids"].size, batch["input_ids"].shape[-1]
    if "position_ids" not in batch:
        return np.arange(0, size + 1, width)
    starts = (batch["position_ids"] == 0) & (batch["attention_mask"] != 0)
    starts[:, 0] = True
    return np.append(starts, True).nonzero()[0]
