"""The stand-in for transformers' `DataCollatorForLanguageModeling`."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding, DataCollatorForLanguageModeling, PreTrainedTokenizerBase

from ..batches.padding import check_length
from ..batches.reading import to_numpy
from ..columns import GUIDE_COLUMNS, PACKED, Batch
from ..guards import guard, padded_with
from ..ragged import Array
from .base import Lineage, SharableCollator, exported, family
from .randomness import hashed

# The batch whose ids are with a subclass's `torch_mask_tokens`. That method's signature has no room
# for these columns, so its call to `super()` finds them here.
_CURRENT_BATCH: ContextVar[Batch | None] = ContextVar("current_batch", default=None)
_LAYOUT = {"attention_mask", "position_ids", PACKED, *GUIDE_COLUMNS} - {"special_tokens_mask"}
_HOOKS = {"pt": "torch_mask_tokens", "np": "numpy_mask_tokens"}


class _Lineage(Lineage):
    """As it is set last, it can also tell which of `unit` and `whole_word_mask` was replaced."""

    def __set__(self, collator: Any, original: SimpleNamespace | None) -> None:
        if original is None and collator.whole_word_mask and collator.unit not in ("token", "word"):
            raise ValueError(
                f'whole_word_mask=True means unit="word". Drop it or unit={collator.unit!r}.'
            )
        super().__set__(collator, original)
        if original is None:
            collator.unit = "word" if collator.whole_word_mask else collator.unit
        elif collator.unit == original.unit:
            collator.whole_word_mask = collator.whole_word_mask
        else:
            collator.unit = collator.unit


@family
@dataclass(eq=False, repr=False)
class MLMCollator(SharableCollator, DataCollatorForLanguageModeling):
    """Pads tokenized examples into a batch and masks it, at rates that hold in every sequence.

    It is a dataclass and a subclass of the stock collator, with the same positional arguments.
    Every argument is also an attribute, which may be changed between calls.

    Args:
        tokenizer: The transformers tokenizer that made the ids. `from_ids` does without one.
        mlm: If false, the labels are a copy of the inputs, for causal models. Only padding loses
            its label, even where it is the EOS token.
        whole_word_mask: The same as `unit="word"`.
        mlm_probability: The share of eligible tokens that become targets.
        mask_replace_prob: The share of targets shown as the mask token.
        random_replace_prob: The share of targets shown as a random token. The rest are kept.
        pad_to_multiple_of: Rounds the batch's width up, `max_length` too.
        return_tensors: "pt" or "np".
        seed: The seed of the masks. By default `torch.initial_seed()`.
        strategy: "exact" for counts that hold in each sequence, or "independent" or "labml" for a
            random draw at each position.
        label_pad: The label of every other position: an integer, or "pad" for the padding id.
        unit: What is chosen as a whole: a "token", a "word" or a "span" of words.
        min_predictions: The fewest targets in a sequence. By default 1 for exact tokens and words,
            and otherwise 0.
        max_predictions: The most targets in a sequence. It wins over the minimum and the rate.
        max_length: Truncates longer rows, and keeps their closing special token.
        padding: "longest", or "max_length" to pad every batch to that. The tokenizer's
            `padding_side` sets the side.
        no_mask_tokens: More ids that are never targets.
        random_tokens: The ids to draw replacements from. By default all ordinary ids.
        span_p: The parameter of the geometric distribution of span lengths.
        min_span_length: The fewest words in a span.
        max_span_length: The most words drawn for a span.
        rate_schedule: Maps progress through training, from 0 to 1, to the rate under `MLMTrainer`.
        rate_schedule_type: "linear" moves evenly from point to point, and "phases" jumps at each.
        packed: Whether `position_ids` that restart mark packed sequences. By default the dataset's
            `packed` column decides, and without one they do, with a warning.
        token_weights: Maps an id, or a tuple of ids that stand in a row, to how much it is favoured
            as a target. Others weigh 1. A `mask_weights` column multiplies these.

    >>> collator = MLMCollator.from_ids(
    ...     vocab_size=500, pad_token_id=2, mask_token_id=1, label_pad="pad", max_length=10,
    ...     padding="max_length", mlm_probability=1 / 3, mask_replace_prob=1, random_replace_prob=0,
    ... ).fixed(seed=2)
    >>> batch = collator([[22, 433, 190, 333, 355, 331]])
    >>> batch["input_ids"].tolist()
    [[22, 433, 1, 333, 1, 331, 2, 2, 2, 2]]
    >>> batch["labels"].tolist()
    [[2, 2, 190, 2, 355, 2, 2, 2, 2, 2]]
    """

    tokenizer: PreTrainedTokenizerBase
    mlm: bool = True
    whole_word_mask: bool = False
    mlm_probability: float | None = 0.15
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    _: KW_ONLY
    strategy: str = "exact"
    label_pad: int | str = -100
    unit: str = "token"
    min_predictions: int | None = None
    max_predictions: int | None = None
    max_length: int | None = None
    padding: str = "longest"
    no_mask_tokens: Iterable[int] = ()
    random_tokens: Iterable[int] | None = None
    span_p: float = 0.2
    min_span_length: int = 1
    max_span_length: int = 10
    rate_schedule: Mapping[float, float] | Sequence[tuple[float, float]] | None = None
    rate_schedule_type: str = "linear"
    packed: bool | None = None
    token_weights: Mapping[Any, float] | None = None
    if hasattr(DataCollatorForLanguageModeling, "tf_experimental_compile"):  # in transformers 4
        tf_experimental_compile: bool = field(default=False, repr=False)
    _lineage: _Lineage = _Lineage()

    generator = None  # subclasses of the stock collator pass this to their samplers

    # Two collators with equal options still give different masks.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if "randomness" not in self.__dict__:  # the constructor is still setting the fields
            return
        if name == "unit":
            self.__dict__["whole_word_mask"] = value == "word"
        elif name == "whole_word_mask" and bool(value) != (self.unit == "word"):
            self.unit = "word" if value else "token"

    def torch_mask_tokens(
        self, inputs: Any, special_tokens_mask: Any = None, offset_mapping: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Mask padded ids. As with the stock collator, a subclass may override this.

        Args:
            inputs: The ids, which are not changed.
            special_tokens_mask: True where a position must not be a target.
            offset_mapping: Each token's place in its text, which can show where words begin.

        Returns:
            New inputs and labels, on the device of `inputs`.
        """
        arrays = self._mask_ids(inputs, special_tokens_mask, offset_mapping)
        masked, labels = map(torch.from_numpy, arrays)
        if not getattr(inputs, "is_cpu", True):
            masked, labels = masked.to(inputs.device), labels.to(inputs.device)
        return masked, padded_with(labels, self.plan.label_pad)

    def numpy_mask_tokens(
        self, inputs: Any, special_tokens_mask: Any = None, offset_mapping: Any = None
    ) -> tuple[Array, Array]:
        """`torch_mask_tokens` for NumPy."""
        return self._mask_ids(inputs, special_tokens_mask, offset_mapping)

    def _call(self, examples: Any, kind: str) -> BatchEncoding:
        if not self.options.mlm or self.overrides("pad", "mask", "decide", _HOOKS[kind]):
            return super()._call(examples, kind)
        # Nobody sees the batch between the halves, so it is not exported, checked again or copied.
        plan = self.plan
        batch = self._padded(examples, plan.vocabulary)
        ids = batch["input_ids"]
        masked = plan.decide(batch, self._next_step(len(ids)))
        batch["labels"] = masked.overwrite(ids, plan.label_pad)
        for name in GUIDE_COLUMNS:
            batch.pop(name, None)
        encoding = exported(batch, kind)
        guard(encoding.data, plan.label_pad)
        return encoding

    def _masked_columns(self, batch: Batch, kind: str) -> dict[str, Any]:
        hook = _HOOKS[kind]
        if not self.options.mlm:
            return {"labels": self.plan.causal_labels(batch)}
        if self.overrides(hook):
            inputs, labels = self._call_override(hook, batch, kind)
        else:
            inputs, labels = self._inputs_and_labels(batch)
        return {"input_ids": inputs, "labels": labels}

    def _inputs_and_labels(self, batch: Batch) -> tuple[Array, Array]:
        plan = self.plan
        masked = self.decide(batch) if self.overrides("decide") else self._decide(plan, batch)
        inputs = batch["input_ids"].copy()
        return inputs, masked.overwrite(inputs, plan.label_pad)

    def _mask_ids(self, inputs: Any, special_tokens_mask: Any, offsets: Any) -> tuple[Array, Array]:
        ids = to_numpy(inputs)
        if ids.dtype.kind not in "iu" or not ids.ndim or not ids.size:
            raise ValueError(
                f"Expected a batch of token ids, got {ids.dtype} of shape {ids.shape}."
            )
        check_length(ids.shape[-1])
        given = {"special_tokens_mask": special_tokens_mask, "offset_mapping": offsets}
        batch = {name: to_numpy(values) for name, values in given.items() if values is not None}
        current = _CURRENT_BATCH.get()
        if current is not None and current["input_ids"].shape == ids.shape:
            batch = {name: current[name] for name in _LAYOUT if name in current} | batch
        return self._inputs_and_labels(batch | {"input_ids": ids.astype(np.int64, copy=False)})

    def _call_override(self, hook: str, batch: Batch, kind: str) -> tuple[Any, Any]:
        ids = batch["input_ids"].copy()
        arguments = {"inputs": ids, "special_tokens_mask": ~self.plan.eligible(batch)}
        if "offset_mapping" in batch:
            arguments["offset_mapping"] = batch["offset_mapping"]
        if self.seed is not None:
            seed = hashed(self._next_step(len(ids)).salt, zlib.crc32(ids.data))
            seeded = torch.Generator().manual_seed if kind == "pt" else np.random.default_rng
            self.__dict__["generator"] = seeded(seed)
        arguments = dict(exported(arguments, kind))
        token = _CURRENT_BATCH.set(batch)
        try:
            return getattr(self, hook)(arguments.pop("inputs"), **arguments)
        finally:
            _CURRENT_BATCH.reset(token)
