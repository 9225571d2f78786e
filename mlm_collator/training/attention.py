"""Packed rows -> the positions and attention mask with which a model keeps sequences apart.

The format of that mask depends on the model and on the transformers release, and a wrong one often
raises nothing. So each format is tried on the model at hand, and the first that works is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .head import logits_of

Inputs = Mapping[str, Any]
Format = Callable[[Any, Tensor], Any]  # model, (batch, query, key) bool -> its attention_mask


def _additive(model: Any, allowed: Tensor) -> Tensor:
    dtype = next(model.parameters()).dtype
    return torch.where(allowed, 0, torch.finfo(dtype).min).to(dtype)[:, None]


def _three_dimensional(model: Any, allowed: Tensor) -> Tensor:
    return allowed.long()


def _by_layer_type(model: Any, allowed: Tensor) -> dict[str, Tensor]:
    reach = model.config.local_attention // 2
    return {
        "full_attention": _additive(model, allowed),
        "sliding_attention": _additive(model, allowed.triu(-reach).tril(reach)),
    }


class PackedAttention:
    """Converts the batches of one model. `low_precision` says that it runs under autocast."""

    def __init__(self, model: Any, *, low_precision: bool) -> None:
        self.model, self._format = model, None
        weights = next(model.parameters())
        if low_precision or weights.element_size() < 4:
            self._tolerance = 5e-2
        else:
            self._tolerance = 1e-4 if weights.device.type == "cpu" else 5e-3  # GPUs may use TF32
        self._first_position = first_position(model)

    def convert(self, inputs: Inputs, sequences: Tensor) -> dict[str, Any]:
        """`sequences` is from `sequence_numbers`, and may be on the host."""
        if self._format is None and sequences.max() > 1:
            self._format = self._find_format(inputs, sequences)
        return self._convert(inputs, sequences, self._format)

    def _convert(self, inputs: Inputs, sequences: Tensor, format: Format | None) -> dict[str, Any]:
        converted = {**inputs, "position_ids": inputs["position_ids"] + self._first_position}
        if format is not None:
            sequences = sequences.to(inputs["input_ids"].device)
            allowed = sequences[:, :, None] == sequences[:, None, :]  # padding sees padding
            converted["attention_mask"] = format(self.model, allowed)
        return converted

    def _find_format(self, inputs: Inputs, sequences: Tensor) -> Any:
        index = int((sequences.amax(1) > 1).nonzero()[0])
        names = [name for name in ("input_ids", "token_type_ids", "position_ids") if name in inputs]
        row = {name: inputs[name][index, None] for name in names}
        # A single mask would override a sliding window, which short sequences cannot reveal.
        windowed = hasattr(getattr(self.model, "config", None), "local_attention")
        faults, training = [], self.model.training
        self.model.eval()
        try:
            for format in (_by_layer_type,) if windowed else (_additive, _three_dimensional):
                try:
                    fault = self._fault(row, sequences[index, None], format)
                except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
                    fault = f"the model raises {type(error).__name__}: {error!s:.120}"
                if fault is None:
                    return format
                faults.append(f"with the {format.__name__[1:].replace('_', ' ')} mask, {fault}")
        finally:
            self.model.train(training)
        raise ValueError(
            f"{type(self.model).__name__} cannot train on packed rows, as its packed and unpacked "
            f"logits must be equal: {'; '.join(faults)}. Use the dataset without packing."
        )

    @torch.no_grad()
    def _fault(self, row: Inputs, sequences: Tensor, format: Format) -> str | None:
        """What goes wrong when `row` is run in this format, if anything."""

        def run(inputs: Inputs) -> Tensor:
            return logits_of(self.model(**inputs))[0].float()

        packed = run(self._convert(row, sequences, format))
        for number in (1, int(sequences.max())):
            own = (sequences[0] == number).to(packed.device)
            # Untrained weights leak less than the tolerance, so first ask for no change at all.
            others = torch.where(own, row["input_ids"], row["input_ids"][:, own][:, -1:])
            among_others = run(self._convert({**row, "input_ids": others}, sequences, format))
            if not torch.allclose(among_others[own], packed[own], rtol=0, atol=1e-6):
                return "tokens attend across sequences"
            alone = run({name: row[name][:, own] for name in row if name != "position_ids"})
            if not (error := (packed[own] - alone).norm() / alone.norm()) <= self._tolerance:
                return f"the logits differ by {error:.2%}"
        return None


def first_position(model: Any) -> int:
    """0, except for RoBERTa and its kin, which count positions from the padding id + 1."""
    embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
    return getattr(embeddings, "padding_idx", -1) + 1


def sequence_numbers(inputs: Inputs) -> Tensor | None:
    """(batch, length): 1, 2, ... for a row's sequences and 0 for its padding.

    None unless the batch has `position_ids` that start from 0, as `pack_dataset` writes them.
    """
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if positions is None or positions.shape != inputs["input_ids"].shape:
        return None
    if mask is not None and getattr(mask, "ndim", None) != 2:  # the caller's own format
        return None
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask != 0
    numbers = ((positions == 0) & real).cumsum(1) * real
    return numbers if torch.equal(numbers > 0, real) else None
