"""The collator of T5's and BART's pretraining."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..batches.padding import Padding, spread_out
from ..checks import integer
from ..columns import IGNORE_INDEX, MAX_ROW_LENGTH, PACKED, Batch
from ..masking import GONE, Masked, splice
from ..ragged import Array, Ragged
from ..vocabulary import Vocabulary
from .base import Lineage, family
from .options import Options
from .sentinels import SpanOptions, SpanPlan
from .sharing import SharableCollator


@family
@dataclass(eq=False, repr=False)
class SpanCorruptionCollator(SharableCollator):
    """Replaces spans by sentinels, and makes the labels that a T5 decoder learns to write.

    Exactly the floor or the ceiling of p·n tokens are hidden, in spans that never touch. The labels
    are each sentinel followed by its span, and then the closing token. It has the methods of
    `MLMCollator`, but for the stock collator's `torch_mask_tokens`.

    Args:
        tokenizer: The transformers tokenizer that made the ids. `from_ids` does without one.
        mlm_probability: The share of eligible tokens that are hidden.
        mean_span_length: Their mean number in a span.
        infilling: BART's format: each span becomes one mask token, and the labels are the whole
            text.
        sentinel_ids: In their order of use. By default the tokenizer's `<extra_id_0>` and so on.
        closing_token_id: What ends the labels. By default the tokenizer's EOS, or else its SEP.
        pad_to_multiple_of: Rounds the batch's width up.
        return_tensors: "pt" or "np".
        seed: The seed of the masks. By default `torch.initial_seed()`.
        max_length: Truncates longer rows, before any span is hidden.
        padding: "longest", or "max_length" for one shape. The inputs then have that width.
        no_mask_tokens: More ids that are never targets.

    >>> collator = SpanCorruptionCollator.from_ids(
    ...     vocab_size=100, pad_token_id=0, mask_token_id=None, sentinel_ids=[99, 98],
    ...     closing_token_id=1, mlm_probability=0.5, mean_span_length=2,
    ... ).fixed()
    >>> batch = collator([[11, 12, 13, 14, 15, 16, 17, 18, 1]])
    >>> batch["input_ids"].tolist(), batch["labels"].tolist()
    ([[99, 12, 13, 98, 17, 18, 1]], [[99, 11, 98, 14, 15, 16, 1]])
    """

    tokenizer: PreTrainedTokenizerBase
    mlm_probability: float = 0.15
    mean_span_length: float = 3.0
    _: KW_ONLY
    infilling: bool = False
    sentinel_ids: Sequence[int] | None = None
    closing_token_id: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    max_length: int | None = None
    padding: str = "longest"
    no_mask_tokens: Iterable[int] = ()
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
        """A column with a value for each token would no longer line up with them."""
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
        """Of the inputs and the labels. Protected tokens can leave each hidden one by itself."""
        if self.padding != "max_length":
            return None, None
        length = self.max_length
        assert length is not None
        hidden = int(np.ceil(self.mlm_probability * length))
        return length, length if self.infilling else 2 * hidden + 1
