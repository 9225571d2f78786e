"""Options and a vocabulary, checked against each other and frozen into lookup tables."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .. import masking
from ..columns import EXAMPLE_NUMBER, IGNORE_INDEX, Batch, packed_sequences
from ..masking import Masked, Recipe, Replacements
from ..masking.draws import digests
from ..ragged import Array, Ragged
from ..vocabulary import Spellings, Vocabulary, word_begins
from .options import Options
from .randomness import Step
from .weights import TokenWeights, WeightTables, position_weights

_STRIDE = 0x9E3779B9  # 2**32 over the golden ratio: its small multiples lie far from each other


@dataclass(frozen=True, eq=False)
class Plan:
    options: Options
    vocabulary: Vocabulary
    maskable: Array  # id -> whether it may be a target
    label_pad: int = IGNORE_INDEX
    spellings: Spellings | None = None
    recipe: Recipe | None = None  # as are the replacements, if `options.mlm` is false
    replacements: Replacements | None = None
    weight_tables: WeightTables | None = None

    @classmethod
    def of(cls, options: Options, vocabulary: Vocabulary, spellings: Spellings | None) -> Plan:
        maskable = maskable_ids(vocabulary, options.no_mask_tokens)
        recipe = replacements = None
        label_pad = _label_pad(options, vocabulary, maskable)
        if options.mlm:
            recipe, any_id = options.recipe(), options.strategy == "labml"
            replacements = _replacements(vocabulary, options.random_tokens, any_id=any_id)
            if options.random_replace_prob and not len(replacements.pool):
                raise ValueError(
                    "There is no token to draw random replacements from. Name some in "
                    "random_tokens, or set random_replace_prob=0."
                )
        weights = _weight_tables(vocabulary, options.token_weights)
        return cls(
            options, vocabulary, maskable, label_pad, spellings, recipe, replacements, weights
        )

    def decide(self, batch: Batch, step: Step) -> Masked:
        """What masking does to a padded batch at a step. It depends on nothing else."""
        if self.recipe is None or self.replacements is None:
            raise ValueError("This collator has mlm=False, so it masks nothing.")
        sequences, eligible = sequences_of(batch), self.eligible(batch).ravel()
        rate = None if step.progress is None else self.options.rate_at(step.progress)
        return masking.decide(
            sequences,
            eligible,
            self.recipe,
            self.replacements,
            salt=step.salt,
            numbers=self.numbers(batch, sequences, eligible, step),
            rates=None if rate is None else np.full(len(sequences), rate),
            word_begins=self._word_begins(batch, sequences),
            weights=position_weights(batch, sequences, self.weight_tables),
        )

    def numbers(self, batch: Batch, sequences: Ragged, eligible: Array, step: Step) -> Array | None:
        """An extra seed for each sequence, so that equal eligible tokens can get other masks.

        In training it is the row's number. In evaluation it is a hash of the text that may not be
        masked, such as a prompt.
        """
        if not step.training:
            return self._digests_of_protected_text(batch, sequences, eligible)
        row_numbers = batch.get(EXAMPLE_NUMBER, step.examples)
        if row_numbers is None or len(sequences) == len(row_numbers):
            return row_numbers
        # Packed sequences take their row's number, and their place in the row.
        by_row = Ragged.of_array(batch["input_ids"]).subset(sequences.starts)
        return by_row.spread(row_numbers) + by_row.ranks * _STRIDE

    def _digests_of_protected_text(
        self, batch: Batch, sequences: Ragged, eligible: Array
    ) -> Array | None:
        """A sequence with no such text gets 0, which is the same as having no number."""
        has_protecting_column = "labels" in batch or "special_tokens_mask" in batch
        if not (has_protecting_column or self.options.no_mask_tokens):
            return None
        unprotected = {
            name: batch[name] for name in ("input_ids", "attention_mask") if name in batch
        }
        is_ordinary = masking.eligible(unprotected, maskable_ids(self.vocabulary, ())).ravel()
        protected = np.flatnonzero(is_ordinary & ~eligible)
        if not len(protected):
            return None
        tokens = Ragged(sequences.subset(protected).bounds, sequences.values[protected])
        return digests(tokens).astype(np.int64)

    def refuse_masked_rows(self, batch: Batch) -> None:
        """Their labels would be replaced, and a target's random token taken for the text."""
        if "labels" not in batch or not self.options.mlm or self.vocabulary.mask_id is None:
            return
        mask_id, labels = self.vocabulary.mask_id, batch["labels"]
        hidden = labels[batch["input_ids"] == mask_id]
        # Labels that are a copy of the ids hold the mask token wherever the text does.
        if len(hidden) and not np.isin(hidden, (IGNORE_INDEX, self.label_pad, mask_id)).all():
            raise ValueError(
                "These rows are masked already: a position with a label shows the mask token. Only "
                "pad them, with transformers' DataCollatorForTokenClassification(tokenizer), or "
                "pass the rows as they were before masking."
            )

    def weights(self, batch: Batch) -> Array | None:
        """How much each flat position of a padded batch is favoured. None if all are alike."""
        return position_weights(batch, sequences_of(batch), self.weight_tables)

    @property
    def marks(self) -> list[int]:
        """The ids that labels hold beside the text, such as sentinels."""
        return []

    def expected_rate(self, sizes: Array) -> float:
        """The share of targets among the eligible tokens of sequences that have so many."""
        return self.options.mlm_probability

    def eligible(self, batch: Batch) -> Array:
        return masking.eligible(batch, self.maskable)

    def causal_labels(self, batch: Batch) -> Array:
        ids = batch["input_ids"]
        real = batch["attention_mask"] != 0
        if not self.vocabulary.pad_is_text:
            real &= ids != self.vocabulary.pad_id
        if "labels" in batch:
            real &= batch["labels"] != IGNORE_INDEX
        return np.where(real, ids, self.label_pad)

    def _word_begins(self, batch: Batch, sequences: Ragged) -> Array | None:
        if self.options.unit == "token":
            return None
        begins = word_begins(batch, sequences.starts, self.vocabulary, self.spellings)
        if begins is not None:
            return begins
        problem = (
            "Word boundaries cannot be derived from this vocabulary. Give each example a word_ids "
            "column (under a stock Trainer, also set remove_unused_columns=False)."
        )
        if self.options.unit == "word":
            raise ValueError(problem)
        warnings.warn(f"{problem} Until then, spans count each token as a word.", stacklevel=2)
        return np.ones(len(sequences.values), bool)


def sequences_of(batch: Batch) -> Ragged:
    """A padded batch's sequences of ids: its rows, or what is packed into them."""
    rows, packed = Ragged.of_array(batch["input_ids"]), packed_sequences(batch)
    return rows if packed is None else Ragged(packed.bounds, rows.values)


def _label_pad(options: Options, vocabulary: Vocabulary, maskable: Array) -> int:
    label = vocabulary.pad_id if isinstance(options.label_pad, str) else options.label_pad
    if label is None:
        raise ValueError(f'label_pad="pad" needs a padding token. {vocabulary.lack("pad")}')
    if not 0 <= label < vocabulary.size:
        return label
    # A causal model's targets are all the tokens of a text, its special ones too.
    can_be_target = maskable[label] if options.mlm else label != vocabulary.unattended_id
    if can_be_target:
        raise ValueError(
            f"label_pad={options.label_pad!r} is the id of a token that can be a target, so the "
            "labels would be ambiguous. Use -100."
        )
    return label


# These are cached because a callback may change a collator's options at every step.


@lru_cache(maxsize=8)
def maskable_ids(vocabulary: Vocabulary, no_mask_tokens: tuple[int, ...]) -> Array:
    """id -> whether it may be a target."""
    vocabulary.check("no_mask_tokens", no_mask_tokens)
    return ~vocabulary.table(vocabulary.special_ids + no_mask_tokens)


@lru_cache(maxsize=8)
def _weight_tables(vocabulary: Vocabulary, weights: TokenWeights | None) -> WeightTables | None:
    return WeightTables(weights, vocabulary) if weights else None


@lru_cache(maxsize=8)
def _replacements(
    vocabulary: Vocabulary, random_tokens: tuple[int, ...] | None, *, any_id: bool
) -> Replacements:
    """What targets may be replaced by: ordinary tokens other than the original, or `any_id`."""
    if vocabulary.mask_id is None:
        raise ValueError(f"{vocabulary.lack('mask')} For a causal model, pass mlm=False.")
    barred = vocabulary.table(() if any_id else vocabulary.special_ids + vocabulary.unused_ids)
    if random_tokens is None:
        pool = np.flatnonzero(~barred)
    else:
        vocabulary.check("random_tokens", random_tokens)
        pool = np.array(random_tokens, np.int64)
        if barred[pool].any():
            raise ValueError(
                f"random_tokens holds the special or unused id {pool[barred[pool]][0]}. "
                'Leave it out, or use strategy="labml", which may insert any id.'
            )
    if any_id:
        return Replacements(vocabulary.mask_id, pool)
    return Replacements.avoiding_originals(vocabulary.mask_id, pool, vocabulary.size)
