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

from ...columns import PACKED
from ..batch_layout import BatchLayout, from_host, own_positions, padding_index
from ..checks.dry_run import Forward, Inputs, failure_of
from ..checks.samples import PackedSample

Format = Callable[[nn.Module, Tensor], Any]  # (batch, query, key) bool -> an attention_mask


def _additive(model: nn.Module, allowed: Tensor) -> Tensor:
    dtype = next(model.parameters()).dtype
    return torch.where(allowed, 0, torch.finfo(dtype).min).to(dtype)[:, None]


def _three_dimensional(model: nn.Module, allowed: Tensor) -> Tensor:
    return allowed.long()


def _by_layer_type(model: Any, allowed: Tensor) -> dict[str, Tensor]:
    half_window = model.config.local_attention // 2
    return {
        "full_attention": _additive(model, allowed),
        "sliding_attention": _additive(model, allowed.triu(-half_window).tril(half_window)),
    }


def formats_for(model: nn.Module) -> list[Format]:
    formats: list[Format] = [_additive, _three_dimensional]
    if hasattr(getattr(model, "config", None), "local_attention"):  # a sliding window
        formats.append(_by_layer_type)
    return formats


def block_diagonal(layout: BatchLayout, device: torch.device) -> Tensor:
    """(batch, query, key): a token sees its own sequence, and padding sees padding."""
    sequences, numbers = layout.sequences, np.full(layout.shape, -1)
    assert sequences is not None
    numbers.flat[sequences.values] = sequences.spread(np.arange(len(sequences)))
    each = from_host(numbers, device)
    return each[:, :, None] == each[:, None]


@dataclass(frozen=True)
class DenseMask:
    format: Format | None
    padding_index: int | None
    faults: str = ""  # why there is no format

    @classmethod
    def tried_on(cls, model: nn.Module, forward: Forward, like: Inputs) -> DenseMask:
        """Find the format that this model reads rightly. Call this within `dry_run`."""
        faults = []
        for format in formats_for(model):
            dense = cls(format, padding_index(model))
            fault = failure_of(partial(dense._try, model, forward, like))
            if fault is None:
                return dense
            faults.append(f"with the {format.__name__[1:].replace('_', ' ')} mask, {fault}")
        return cls(None, padding_index(model), "; ".join(faults))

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
        allowed = block_diagonal(layout, ids.device)
        return converted | {"attention_mask": self.format(model, allowed)}
