"""The options and the plan of span corruption: which spans go, and what stands for each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from numbers import Real

import numpy as np
from transformers import PreTrainedTokenizerBase

from .. import masking
from ..checks import integer
from ..columns import IGNORE_INDEX, MASK_WEIGHTS, Batch, packed_sequences
from ..masking import GONE, Masked, Recipe, Treatment
from ..ragged import Array
from ..vocabulary import Vocabulary
from .options import Options, option
from .plan import Plan, maskable_ids, numbered_sequences
from .steps import Step

SENTINEL = "<extra_id_{}>"


@dataclass(frozen=True)
class SpanOptions(Options):
    mean_span_length: float = option(3.0, "The mean number of tokens in a hidden span.")
    infilling: bool = option(False, "BART's format: a mask token for a span, and the whole text.")
    sentinel_ids: tuple[int, ...] | None = option(None, "In their order of use.")
    closing_token_id: int | None = option(None, "What ends the labels.")

    def __post_init__(self) -> None:
        super().__post_init__()
        length = self.mean_span_length
        if not isinstance(length, Real) or not 1 <= length < math.inf:
            raise ValueError(f"mean_span_length must be a number of at least 1, got {length!r}.")
        if self.infilling not in (True, False):
            raise ValueError(f"infilling must be True or False, got {self.infilling!r}.")
        values = vars(self)
        values.update(mean_span_length=float(length), infilling=bool(self.infilling))
        if self.closing_token_id is not None:
            values["closing_token_id"] = integer("closing_token_id", self.closing_token_id, 0)
        if self.sentinel_ids is not None:
            ids = values["sentinel_ids"] = tuple(
                integer("A sentinel", i) for i in self.sentinel_ids
            )
            if len(set(ids)) < len(ids):
                raise ValueError("sentinel_ids holds an id twice. Each span needs one of its own.")


@dataclass(frozen=True, eq=False)
class SpanPlan(Plan):
    options: SpanOptions
    recipe: Recipe
    sentinels: Array  # empty for infilling
    closing_id: int | None

    @classmethod
    def of_tokens(
        cls, options: SpanOptions, vocabulary: Vocabulary, tokenizer: PreTrainedTokenizerBase | None
    ) -> SpanPlan:
        if vocabulary.pad_id is None:
            raise ValueError("Span corruption needs a padding token. Set one.")
        sentinels, closing = ((), None) if options.infilling else _marks(options, tokenizer)
        if options.infilling and vocabulary.mask_id is None:
            raise ValueError("Infilling needs a mask token, and the tokenizer has none. Add one.")
        marks = () if closing is None else (*sentinels, closing)
        vocabulary.check("sentinel_ids or closing_token_id", marks)
        maskable = maskable_ids(vocabulary, options.no_mask_tokens + marks)
        recipe = Recipe(options.mlm_probability, mask_share=1.0, random_share=0.0, exact=True)
        return cls(
            options, vocabulary, None, maskable, IGNORE_INDEX, recipe, None, None,
            np.array(sentinels, np.int64), closing,
        )  # fmt: skip

    @property
    def marks(self) -> list[int]:
        """The ids in the labels that are no text."""
        return [] if self.closing_id is None else [*self.sentinels.tolist(), self.closing_id]

    def decide(self, batch: Batch, step: Step) -> Masked:
        """A span's first token is shown as its sentinel, and the others are `GONE`."""
        if packed_sequences(batch) is not None or MASK_WEIGHTS in batch:
            raise ValueError(
                f"Span corruption takes neither packed rows nor {MASK_WEIGHTS}. Join the texts "
                "into plain blocks."
            )
        (rows, numbers), eligible = numbered_sequences(batch, step), self.eligible(batch).ravel()
        self._check_for_sentinels(rows.values[~eligible])
        length = self.options.mean_span_length
        hidden = masking.hide_spans(
            rows, eligible, self.recipe.rate, length, salt=step.salt, numbers=numbers
        )

        targets = hidden.values
        opens = np.empty(len(targets) + 1, bool)
        opens[1:-1], opens[hidden.bounds] = targets[1:] - targets[:-1] > 1, True
        spans, shown = hidden.subset(opens[:-1].nonzero()[0]), np.full(len(targets), GONE)
        if self.options.infilling:
            shown[spans.values] = self.vocabulary.mask_id
        else:
            self.check_enough_sentinels(spans.sizes.max())
            shown[spans.values] = self.sentinels[spans.ranks]
        treatments = np.full(len(targets), Treatment.MASKED, np.int8)
        return Masked(eligible, targets, treatments, rows.values.take(targets), shown)

    def longest(self, tokens: Array) -> tuple[Array, Array]:
        """The most that is left of so many eligible tokens, and the most spans in them."""
        due = self.recipe.rate * tokens
        hidden = np.stack([np.floor(due + 1e-9), np.ceil(due - 1e-9)]).astype(np.int64)
        spans = masking.span_counts(tokens, hidden, self.options.mean_span_length)
        return (tokens - hidden + spans).max(0), spans.max(0)

    def check_enough_sentinels(self, spans: int) -> None:
        if spans > len(self.sentinels) and not self.options.infilling:
            raise ValueError(
                f"A row needs {spans:,} sentinels, and there are {len(self.sentinels):,}. Use "
                "shorter rows, a lower mlm_probability or a larger mean_span_length."
            )

    @cached_property
    def _is_sentinel(self) -> Array:
        return self.vocabulary.table(self.sentinels)

    def _check_for_sentinels(self, ids: Array) -> None:
        if (found := self._is_sentinel.take(ids)).any():
            raise ValueError(
                f"An example holds the sentinel {ids[found][0]}, so its labels would be ambiguous. "
                "Tokenize with split_special_tokens=True, or remove that text."
            )


def sentinels_of(tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    ids = map(tokenizer.get_vocab().get, map(SENTINEL.format, count()))
    return tuple(takewhile(lambda each: each is not None, ids))


def _marks(
    options: SpanOptions, tokenizer: PreTrainedTokenizerBase | None
) -> tuple[tuple[int, ...], int]:
    """The sentinels and the closing token: those that were given, or else the tokenizer's."""
    sentinels, closing = options.sentinel_ids, options.closing_token_id
    if tokenizer is not None:
        sentinels = sentinels_of(tokenizer) if sentinels is None else sentinels
        ends = (closing, tokenizer.eos_token_id, tokenizer.sep_token_id)
        closing = next((each for each in ends if each is not None), None)
    if not sentinels:
        raise ValueError(
            f"There are no sentinels, such as T5's {SENTINEL.format(0)}. Add them to the "
            "tokenizer, name them in sentinel_ids, or set infilling=True for BART's format."
        )
    if closing is None or closing in sentinels:
        raise ValueError("The labels need a closing token of their own. Set closing_token_id.")
    return sentinels, closing
