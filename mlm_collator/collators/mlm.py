"""The stand-in for transformers' `DataCollatorForLanguageModeling`."""

from __future__ import annotations

import zlib
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding, DataCollatorForLanguageModeling

from ..batches.padding import check_length
from ..batches.reading import to_numpy
from ..columns import GUIDE_COLUMNS, PACKED, Batch
from ..ragged import Array
from .base import Collator, Lineage, collator_class, exported
from .guards import guard, padded_with
from .options import BatchFields, MaskingFields, option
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


@collator_class
@dataclass(eq=False, repr=False)
class MLMCollator(MaskingFields, BatchFields, Collator, DataCollatorForLanguageModeling):
    """Pads tokenized examples into a batch and masks it, at rates that hold in every sequence.

    It is a dataclass and a subclass of the stock collator, with the same positional arguments.
    Every argument is also an attribute, which may be changed between calls.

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

    whole_word_mask: bool = option(False, 'The same as `unit="word"`.')
    _: KW_ONLY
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
        plan.refuse_masked_rows(batch)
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
