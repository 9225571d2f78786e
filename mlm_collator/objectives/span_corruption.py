"""The collator of span corruption: T5's objective, BART's and UL2's."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np

from ..batches.padding import spread_out
from ..checks import integer
from ..collators.base import Collator
from ..collators.options import BatchFields, Options, with_documented_options
from ..collators.plan import Plan
from ..collators.stock import Lineage
from ..columns import IGNORE_INDEX, MAX_ROW_LENGTH, PACKED
from ..masking import GONE, Masked
from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary
from .denoisers import SpanFields, SpanOptions
from .noise import splice
from .sentinels import numbered, sentinels_of
from .span_plan import SpanPlan


@with_documented_options
@dataclass(eq=False, repr=False)
class SpanCorruptionCollator(BatchFields, SpanFields, Collator):
    """Replaces spans by sentinels, and makes the labels that a T5 decoder learns to write.

    Exactly the floor or the ceiling of p·n tokens are hidden, in spans that never touch. The labels
    are each sentinel followed by its span, and then the closing token. `denoisers` gives BART's
    noise, UL2's mixture or one of your own. It has the methods of `MLMCollator`, but for the stock
    collator's `torch_mask_tokens`.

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
        left, _ = self.span_plan.longest(np.arange(MAX_ROW_LENGTH - special + 1))
        tokens = int(np.maximum.accumulate(left).searchsorted(room, "right")) - 1
        if tokens < 1:
            raise ValueError(f"An input_length of {input_length} leaves no room beside the prefix.")
        self.check_length(tokens + special)
        return tokens + special

    def check_length(self, length: int) -> None:
        """Refuse a length at which a row might have more spans than there are sentinels."""
        _, spans = self.span_plan.longest(np.arange(max(length - self._special_tokens(), 0) + 1))
        self.span_plan.check_sentinels(spans.max(), self.span_plan.free_sentinels)

    @property
    def span_plan(self) -> SpanPlan:
        return cast(SpanPlan, self.plan)

    def _new_plan(self, options: Options, vocabulary: Vocabulary) -> SpanPlan:
        return SpanPlan.of_tokens(cast(SpanOptions, options), vocabulary, self.tokenizer)

    def _special_tokens(self) -> int:
        return 0 if self.tokenizer is None else self.tokenizer.num_special_tokens_to_add()

    def _masked_columns(self, batch: dict[str, Any], plan: Plan, kind: str) -> dict[str, Any]:
        ids, masked = batch["input_ids"], self._decisions(batch, plan)
        real = batch["attention_mask"] != 0
        inputs = splice(masked.shuffled(ids), real, masked.targets, masked.shown, masked.inserted)
        if self.span_plan.options.infills:  # whose labels are the text itself
            labels = Ragged.of_sizes(real.sum(1), ids[real])
        else:
            labels = self._spans(masked, ids)

        input_width, label_width = self._fixed_widths()
        input_padding = self._padding()._replace(max_length=input_width)
        label_padding = input_padding._replace(max_length=label_width, left=False)
        input_ids, filled = spread_out(inputs, input_padding, plan.vocabulary.pad_id)
        # A column with a value for each token would no longer line up.
        per_row = {
            name: values
            for name, values in batch.items()
            if name != PACKED and getattr(values, "shape", ())[:2] != ids.shape
        }
        return per_row | {
            "input_ids": input_ids,
            "attention_mask": filled.astype(np.int64),
            "labels": spread_out(labels, label_padding, IGNORE_INDEX)[0],
        }

    def _spans(self, masked: Masked, ids: Array) -> Ragged:
        """Each row's sentinels, each before its span, and then the closing token."""
        hidden = Ragged.of_array(ids).subset(masked.targets)
        spans = hidden.subset((masked.shown != GONE).nonzero()[0])
        labels = Ragged.of_sizes(hidden.sizes + spans.sizes + 1)
        earlier_sentinels = np.arange(len(spans.values))
        earlier_closings = spans.spread(np.arange(len(spans)))
        marks = spans.values + earlier_sentinels + earlier_closings
        closings = labels.bounds[1:] - 1
        is_text = np.ones(labels.bounds[-1], bool)
        is_text[marks] = is_text[closings] = False

        values = np.empty(labels.bounds[-1], np.int64)
        values[is_text] = masked.originals
        values[marks] = masked.shown[spans.values]
        values[closings] = self.span_plan.closing_id
        return Ragged(labels.bounds, values)

    def _fixed_widths(self) -> tuple[int | None, int | None]:
        """The widths of the inputs and the labels. At worst each hidden token is its own span."""
        if self.padding != "max_length":
            return None, None
        length, plan = self.max_length, self.span_plan
        assert length is not None
        hidden = math.ceil(max(each.rate for each in plan.options.mixture) * length)
        label_width = length if plan.options.infills else 2 * hidden + 1
        return length + plan.longest_prefix, label_width

    @classmethod
    def migrated_options(
        cls, options: dict[str, Any], saved: Any, tokenizer: Any
    ) -> dict[str, Any]:
        """A file from before denoisers used `<extra_id_N>`, even where the model has others."""
        is_older = "denoisers" not in saved and not isinstance(tokenizer, Vocabulary)
        if is_older and options.get("sentinel_ids") is None:
            used = numbered(tokenizer)
            options["sentinel_ids"] = used if used and used != sentinels_of(tokenizer) else None
        return options
