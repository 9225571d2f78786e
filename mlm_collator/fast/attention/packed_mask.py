"""A block-diagonal attention mask, for packed rows in a model that cannot be unpadded.

The format of that mask depends on the model and on the transformers release, and a wrong one often
raises nothing. So each format is verified on the model at hand, and the first that works is kept.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...calling import Forward, Inputs
from ...columns import PACKED
from ...ragged import Array
from ..batch_layout import BatchLayout, from_host, own_positions, padding_index
from ..checks.changes import modules_of
from ..checks.dry_run import failure_of, unchanged
from ..checks.samples import PackedSample
from .kernels import FlashAttention
from .own_flash import has_own_flash

# A batch's layout -> the inputs that let each token see only its own sequence.
Format = Callable[[nn.Module, BatchLayout, torch.device], dict[str, Any]]


def _additive(model: nn.Module, layout: BatchLayout, device: torch.device) -> dict[str, Any]:
    return {"attention_mask": _as_bias(model, _block_diagonal(layout, device))}


def _three_dimensional(_: nn.Module, layout: BatchLayout, device: torch.device) -> dict[str, Any]:
    return {"attention_mask": _block_diagonal(layout, device).long()}


def _by_layer_type(model: Any, layout: BatchLayout, device: torch.device) -> dict[str, Any]:
    allowed, half_window = _block_diagonal(layout, device), model.config.local_attention // 2
    masks = {
        "full_attention": _as_bias(model, allowed),
        "sliding_attention": _as_bias(model, allowed.triu(-half_window).tril(half_window)),
    }
    return {"attention_mask": masks}


def _flash(_: nn.Module, layout: BatchLayout, device: torch.device) -> dict[str, Any]:
    """The bounds of the sequences, and of each run of padding, in the flattened batch."""
    starts = np.diff(_sequence_numbers(layout), prepend=-2) != 0
    sizes = np.diff(np.flatnonzero(starts), append=starts.size)
    return FlashAttention(sizes, device).for_own_flash()


def formats_for(model: nn.Module) -> list[Format]:
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):  # whose decoder reads the mask too
        return []
    if has_own_flash(model):  # which would turn any dense mask into indices that are out of range
        return [_flash]
    formats: list[Format] = [_additive, _three_dimensional]
    if hasattr(config, "local_attention"):  # a sliding window
        formats.append(_by_layer_type)
    return formats


def _sequence_numbers(layout: BatchLayout) -> Array:
    """(batch, length): which sequence a token belongs to, and -1 at the padding."""
    sequences, numbers = layout.sequences, np.full(layout.shape, -1)
    assert sequences is not None
    numbers.flat[sequences.values] = sequences.spread(np.arange(len(sequences)))
    return numbers


def _block_diagonal(layout: BatchLayout, device: torch.device) -> Tensor:
    """(batch, query, key): a token sees its own sequence, and padding sees padding."""
    numbers = from_host(_sequence_numbers(layout), device)
    return numbers[:, :, None] == numbers[:, None]


def _as_bias(model: nn.Module, allowed: Tensor) -> Tensor:
    dtype = next(model.parameters()).dtype
    return torch.where(allowed, 0, torch.finfo(dtype).min).to(dtype)[:, None]


@dataclass(frozen=True)
class DenseMask:
    format: Format | None
    padding_index: int | None
    faults: str = ""  # why there is no format

    @classmethod
    def tried_on(cls, model: nn.Module, forward: Forward, like: Inputs) -> DenseMask:
        """Find the format that this model reads rightly. Call this within `dry_run`."""
        faults, check_unchanged = [], unchanged(partial(modules_of, model))
        for format in formats_for(model):
            dense = cls(format, padding_index(model))
            fault = failure_of(partial(dense._try, model, forward, like))
            if change := failure_of(check_unchanged):
                return cls(None, padding_index(model), change)
            if fault is None:
                return dense
            faults.append(f"with the {format.__name__[1:].replace('_', ' ')} mask, {fault}")
        return cls(None, padding_index(model), "; ".join(faults) or "it has a decoder")

    def _try(self, model: nn.Module, forward: Forward, like: Inputs) -> None:
        def run(inputs: Inputs) -> object:
            return forward(**self.convert(model, inputs, BatchLayout.of(inputs)))

        PackedSample(model, forward, like).check(run)

    def convert(self, model: nn.Module, inputs: Inputs, layout: BatchLayout) -> dict[str, Any]:
        """Return inputs with which the ordinary forward pass keeps packed sequences apart."""
        ids = inputs["input_ids"]
        converted = {name: values for name, values in inputs.items() if name != PACKED}
        converted["position_ids"] = own_positions(ids, inputs["position_ids"], self.padding_index)
        if not layout.shares_rows:
            return converted
        if self.format is None:
            raise ValueError(
                f"{type(model).__name__} cannot train on packed rows, as its packed and unpacked "
                f"logits must be equal: {self.faults}. Use the dataset without packing. If the "
                "position_ids are your own, pass packed=False to MLMCollator."
            )
        return converted | self.format(model, layout, ids.device)
