"""The stand-in for transformers' `DataCollatorForLanguageModeling`.

Start reading at `MLMCollator._collate`, which is one whole call.
"""

from __future__ import annotations

import zlib
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, cast

import numpy as np
import torch
from transformers import BatchEncoding, DataCollatorForLanguageModeling

from ..batches.padding import check_length
from ..batches.reading import to_numpy
from ..columns import Batch
from ..ragged import Array
from .base import Collator, exported, finished, without_guides
from .options import BatchFields, MaskingFields, option, with_documented_options
from .plan import Plan
from .randomness import hashed
from .stock import HOOKS, Lineage, layout_in_hook, offering_layout


@with_documented_options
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

    # The other options are the fields of `MaskingFields` and `BatchFields`.
    whole_word_mask: bool = option(False, 'The same as `unit="word"`.')
    _: KW_ONLY
    if hasattr(DataCollatorForLanguageModeling, "tf_experimental_compile"):  # in transformers 4
        tf_experimental_compile: bool = field(default=False, repr=False)
    _lineage: Lineage = Lineage()

    # Two collators with equal options still give different masks.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def _collate(self, examples: Any, kind: str) -> BatchEncoding:
        """Pad, choose, corrupt and label. With 1 as the mask token and 0 as the padding:

        examples    [22, 43, 19, 33], [35, 31]
        padded      [22, 43, 19, 33], [35, 31, 0, 0]
        targets     the positions 2 and 4, of which the first is masked and the second replaced
        input_ids   [22, 43, 1, 33], [87, 31, 0, 0]
        labels      [-100, -100, 19, -100], [35, -100, -100, -100]
        """
        plan = self.plan
        if not plan.options.mlm or self.overrides("pad", "mask", "decide", HOOKS[kind]):
            return super()._collate(examples, kind)

        batch = self._padded(examples, plan.vocabulary)
        plan.refuse_masked_rows(batch)
        # Choose the targets, and the token that each will show. `masking/pipeline.py` does that.
        masked = plan.decide(batch, self._next_step(batch))
        # Write those tokens into the ids, and the original ones into the labels.
        batch["labels"] = masked.overwrite(batch["input_ids"], plan.label_pad)
        return finished(without_guides(batch), plan, kind)

    # The rest serves `mask`, `mlm=False`, and subclasses that override the stock collator's hooks.

    def _masked_columns(self, batch: dict[str, Any], plan: Plan, kind: str) -> dict[str, Any]:
        if not plan.options.mlm:
            batch["labels"] = plan.causal_labels(batch)
        elif self.overrides(HOOKS[kind]):
            batch["input_ids"], batch["labels"] = self._call_hook(batch, plan, kind)
        else:
            batch["labels"] = self._mask_in_place(batch, plan)
        return batch

    def _mask_in_place(self, batch: Batch, plan: Plan) -> Array:
        return self._decisions(batch, plan).overwrite(batch["input_ids"], plan.label_pad)

    generator = None  # subclasses of the stock collator pass this to their samplers

    def torch_mask_tokens(
        self, inputs: Any, special_tokens_mask: Any = None, offset_mapping: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Mask padded ids. As with the stock collator, a subclass may override this.

        Args:
            inputs: The ids, of shape (batch, length). They are not changed.
            special_tokens_mask: True where a position must not be a target.
            offset_mapping: Each token's place in its text, which can show where words begin.

        Returns:
            New inputs and labels, on the device of `inputs`.
        """
        from .guards import padded_with  # which a plain call never needs

        arrays = self._masked_copy(inputs, special_tokens_mask, offset_mapping)
        masked, labels = map(torch.from_numpy, arrays)
        if not getattr(inputs, "is_cpu", True):
            masked, labels = masked.to(inputs.device), labels.to(inputs.device)
        return masked, padded_with(labels, self.plan.label_pad)

    def numpy_mask_tokens(
        self, inputs: Any, special_tokens_mask: Any = None, offset_mapping: Any = None
    ) -> tuple[Array, Array]:
        """`torch_mask_tokens` for NumPy."""
        return self._masked_copy(inputs, special_tokens_mask, offset_mapping)

    def _masked_copy(self, inputs: Any, special: Any, offsets: Any) -> tuple[Array, Array]:
        plan, ids = self.plan, to_numpy(inputs)
        if ids.dtype.kind not in "iu" or not ids.ndim or not ids.size:
            raise ValueError(
                f"Expected a batch of token ids, got {ids.dtype} of shape {ids.shape}."
            )
        check_length(ids.shape[-1])
        batch = layout_in_hook(ids.shape)
        batch["input_ids"] = ids.astype(np.int64, order="C")
        plan.vocabulary.check("input_ids", batch["input_ids"])
        for name, values in (("special_tokens_mask", special), ("offset_mapping", offsets)):
            if values is not None:
                batch[name] = to_numpy(values)
        return batch["input_ids"], self._mask_in_place(batch, plan)

    def _call_hook(self, batch: Batch, plan: Plan, kind: str) -> tuple[Any, Any]:
        """Call a subclass's hook as the stock collator would."""
        ids = batch["input_ids"]
        columns = {"inputs": ids, "special_tokens_mask": ~plan.eligible(batch)}
        if "offset_mapping" in batch:
            columns["offset_mapping"] = batch["offset_mapping"]
        if self.seed is not None:
            seed = hashed(self._next_step(batch).salt, zlib.crc32(ids.data))
            seeded = torch.Generator().manual_seed if kind == "pt" else np.random.default_rng
            self.generator = cast(Any, seeded(seed))
        arguments = dict(exported(columns, kind))
        with offering_layout(batch):
            return getattr(self, HOOKS[kind])(arguments.pop("inputs"), **arguments)
