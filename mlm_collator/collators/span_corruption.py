"""The collator of T5's span corruption and BART's infilling, with its options and its plan."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import count, takewhile
from numbers import Real
from typing import Any, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from .. import masking
from ..batches.padding import Padding, spread_out
from ..checks import integer
from ..columns import IGNORE_INDEX, MASK_WEIGHTS, MAX_ROW_LENGTH, PACKED, Batch, packed_sequences
from ..masking import GONE, Masked, Recipe, Treatment, splice
from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary
from .base import Collator, Lineage, collator_class
from .options import BatchFields, Options, RateField, option
from .plan import Plan, maskable_ids, numbered_sequences
from .randomness import Step

SENTINEL = "<extra_id_{}>"


@dataclass(eq=False, repr=False)
class SpanFields(RateField):
    mean_span_length: float = option(3.0, "The mean number of tokens in a hidden span.")
    _: KW_ONLY
    infilling: bool = option(
        False, "BART's format: each span becomes one mask token, and the labels are the whole text."
    )
    sentinel_ids: Sequence[int] | None = option(
        None, "In their order of use. By default the tokenizer's `<extra_id_0>` and so on."
    )
    closing_token_id: int | None = option(
        None, "What ends the labels. By default the tokenizer's EOS, or else its SEP."
    )


@dataclass(unsafe_hash=True)
class SpanOptions(SpanFields, Options):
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
    return tuple(sentinels), closing


@collator_class
@dataclass(eq=False, repr=False)
class SpanCorruptionCollator(BatchFields, SpanFields, Collator):
    """Replaces spans by sentinels, and makes the labels that a T5 decoder learns to write.

    Exactly the floor or the ceiling of p·n tokens are hidden, in spans that never touch. The labels
    are each sentinel followed by its span, and then the closing token. It has the methods of
    `MLMCollator`, but for the stock collator's `torch_mask_tokens`.

    >>> collator = SpanCorruptionCollator.from_ids(
    ...     vocab_size=100, pad_token_id=0, mask_token_id=None, sentinel_ids=[99, 98],
    ...     closing_token_id=1, mlm_probability=0.5, mean_span_length=2,
    ... ).fixed()
    >>> batch = collator([[11, 12, 13, 14, 15, 16, 17, 18, 1]])
    >>> batch["input_ids"].tolist(), batch["labels"].tolist()
    ([[99, 12, 13, 98, 17, 18, 1]], [[99, 11, 98, 14, 15, 16, 1]])
    """

    _: KW_ONLY
    _lineage: Lineage = Lineage()

    options_type = SpanOptions
    keeps_positions = False

    def raw_length(self, input_length: int) -> int:
        """The longest row, with the tokenizer's special tokens, whose inputs always fit a length.

        Args:
            input_length: The most tokens that the encoder should get.
        """
        special = self._special_tokens()
        room = integer("input_length", input_length, special + 1, MAX_ROW_LENGTH) - special
        left, _ = self._span_plan.longest(np.arange(MAX_ROW_LENGTH - special + 1))
        tokens = int(np.maximum.accumulate(left).searchsorted(room, "right")) - 1
        self.check_length(tokens + special)
        return tokens + special

    def check_length(self, length: int) -> None:
        """Refuse a length at which a row might have more spans than there are sentinels."""
        _, spans = self._span_plan.longest(np.arange(max(length - self._special_tokens(), 0) + 1))
        self._span_plan.check_enough_sentinels(spans.max())

    @property
    def _span_plan(self) -> SpanPlan:
        return cast(SpanPlan, self.plan)

    def _new_plan(self, options: Options, vocabulary: Vocabulary) -> SpanPlan:
        return SpanPlan.of_tokens(cast(SpanOptions, options), vocabulary, self.tokenizer)

    def _special_tokens(self) -> int:
        return 0 if self.tokenizer is None else self.tokenizer.num_special_tokens_to_add()

    def _passed_on(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The columns to keep. One with a value for each token would no longer line up."""
        shape, kept = tuple(batch["input_ids"].shape), super()._passed_on(batch)
        kept.pop(PACKED, None)
        return {k: v for k, v in kept.items() if tuple(getattr(v, "shape", ()))[:2] != shape}

    def _masked_columns(self, batch: Batch, kind: str) -> dict[str, Any]:
        ids, masked = batch["input_ids"], self.decide(batch)
        real = batch["attention_mask"] != 0
        inputs, none = splice(ids, real, masked.targets, masked.shown), masked.targets[:0]
        labels = splice(ids, real, none, none) if self.infilling else self._spans(masked, ids)

        padding, (for_inputs, for_labels) = self._padding(), self._fixed_widths()
        input_ids, filled = spread_out(
            inputs, padding._replace(max_length=for_inputs), self.vocabulary.pad_id
        )
        on_the_right: Padding = padding._replace(max_length=for_labels, left=False)
        return {
            "input_ids": input_ids,
            "attention_mask": filled.astype(np.int64),
            "labels": spread_out(labels, on_the_right, IGNORE_INDEX)[0],
        }

    def _spans(self, masked: Masked, ids: Array) -> Ragged:
        """Each row's sentinels, each before its span, and then the closing token."""
        hidden = Ragged.of_array(ids).subset(masked.targets)
        spans = hidden.subset((masked.shown != GONE).nonzero()[0])
        labels = Ragged.of_sizes(hidden.sizes + spans.sizes + 1)
        marks = spans.values + np.arange(len(spans.values)) + spans.spread(np.arange(len(spans)))
        closings = labels.bounds[1:] - 1
        values, is_text = np.empty(labels.bounds[-1], np.int64), np.ones(labels.bounds[-1], bool)
        is_text[marks] = is_text[closings] = False
        values[is_text], values[marks] = masked.originals, masked.shown[spans.values]
        values[closings] = self._span_plan.closing_id
        return Ragged(labels.bounds, values)

    def _fixed_widths(self) -> tuple[int | None, int | None]:
        """The widths of the inputs and the labels. At worst each hidden token is its own span."""
        if self.padding != "max_length":
            return None, None
        length = self.max_length
        assert length is not None
        hidden = int(np.ceil(self.mlm_probability * length))
        return length, length if self.infilling else 2 * hidden + 1
