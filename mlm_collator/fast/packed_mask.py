"""Packed rows for a model that cannot take a flat row: a mask with a cell for each pair of tokens.

The format of that mask depends on the model and on the transformers release, and a wrong one often
raises nothing. So each format is tried on the model at hand, and the first that works is kept.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..columns import PACKED
from .batch_layout import Layout, own_positions, padding_index, sent
from .dry_run import Forward, Inputs, fault_in
from .verify_inputs import PackedSample

Format = Callable[[nn.Module, Tensor], Any]  # (batch, query, key) bool -> an attention_mask


def _additive(model: nn.Module, allowed: Tensor) -> Tensor:
    dtype = next(model.parameters()).dtype
    return torch.where(allowed, 0, torch.finfo(dtype).min).to(dtype)[:, None]


def _three_dimensional(model: nn.Module, allowed: Tensor) -> Tensor:
    return allowed.long()


def _by_layer_type(model: Any, allowed: Tensor) -> dict[str, Tensor]:
    reach = model.config.local_attention // 2
    return {
        "full_attention": _additive(model, allowed),
        "sliding_attention": _additive(model, allowed.triu(-reach).tril(reach)),
    }


@dataclass(frozen=True)
class DenseMask:
    format: Format | None
    padding_index: int | None
    faults: str = ""  # why there is no format

    @classmethod
    def tried_on(cls, model: nn.Module, forward: Forward, like: Inputs) -> DenseMask:
        """Call this within `undisturbed`."""
        faults = []
        for format in (_additive, _three_dimensional, _by_layer_type):
            if format is _by_layer_type and not hasattr(
                getattr(model, "config", 0), "local_attention"
            ):
                continue
            dense = cls(format, padding_index(model))
            fault = fault_in(partial(dense._try, model, forward, like))
            if fault is None:
                return dense
            faults.append(f"with the {format.__name__[1:].replace('_', ' ')} mask, {fault}")
        return cls(None, padding_index(model), "; ".join(faults))

    def _try(self, model: nn.Module, forward: Forward, like: Inputs) -> None:
        def run(inputs: Inputs) -> object:
            return forward(**self.convert(model, inputs, Layout.of(inputs)))

        PackedSample(model, forward, like).check(run)

    def convert(self, model: nn.Module, inputs: Inputs, layout: Layout) -> dict[str, Any]:
        """Packed inputs -> those with which the ordinary forward pass keeps the sequences apart."""
        ids, sequences = inputs["input_ids"], layout.sequences
        converted = {name: values for name, values in inputs.items() if name != PACKED}
        converted["position_ids"] = own_positions(ids, inputs["position_ids"], self.padding_index)
        if sequences is None or not layout.shares_rows:
            return converted
        if self.format is None:
            raise ValueError(
                f"{type(model).__name__} cannot train on packed rows, as its packed and unpacked "
                f"logits must be equal: {self.faults}. Use the dataset without packing. If the "
                "position_ids are your own, pass packed=False to MLMCollator."
            )
        numbers = np.full(layout.shape, -1)  # so padding sees padding
        numbers.flat[sequences.values] = sequences.spread(np.arange(len(sequences)))
        each = sent(numbers, ids.device)
        return converted | {"attention_mask": self.format(model, each[:, :, None] == each[:, None])}
