"""Where a batch's tokens, sequences and targets lie, computed on the host; and position ids."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from ..calling import Inputs
from ..columns import IGNORE_INDEX, PACKED, packed_sequences
from ..ragged import Array, Ragged

PINNING = ("cuda",)  # a non-blocking copy to MPS could read host memory that was freed


@dataclass(frozen=True, eq=False)
class BatchLayout:
    """Positions are flat indices into the batch."""

    real: Array  # (batch, length) whether it is a token and not padding
    sequences: Ragged | None  # the positions of real tokens; None if the mask is the caller's own
    packed: bool
    targets: Array | None  # None unless the labels are one for each token

    @classmethod
    def of(cls, inputs: Inputs) -> BatchLayout:
        """Read a batch's layout. Tensors on an accelerator cost one synchronisation."""
        rows, width = shape = inputs["input_ids"].shape
        host = {
            name: inputs[name].numpy(force=True)
            for name in ("attention_mask", "position_ids", "labels")
            if getattr(inputs.get(name), "shape", None) == shape
            and not inputs[name].is_floating_point()
        }
        targets = np.flatnonzero(host["labels"] != IGNORE_INDEX) if "labels" in host else None
        mask = inputs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == shape and mask.is_floating_point():
            host["attention_mask"] = mask.float().numpy(force=True)
        real = host.get("attention_mask", np.ones(shape, bool))
        has_other_shape = mask is not None and "attention_mask" not in host
        has_other_values = np.any((real != 0) & (real != 1))
        if has_other_shape or has_other_values:  # the mask is the caller's own
            return cls(np.ones(shape, bool), None, False, targets)

        if inputs.get(PACKED) is not None:
            host[PACKED] = np.broadcast_to(torch.as_tensor(inputs[PACKED]).numpy(force=True), rows)
        packed = packed_sequences(host | {"input_ids": real})
        whole = Ragged(np.arange(rows + 1) * width) if packed is None else packed
        tokens = whole.subset(np.flatnonzero(real))
        sequences = Ragged(np.unique(tokens.bounds), tokens.values)  # less the empty ones
        return cls(real != 0, sequences, packed is not None, targets)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape

    def scored(self, shift: int) -> Array:
        """The targets that have logits `shift` positions before them."""
        assert self.targets is not None
        return self.targets[self.targets % self.shape[1] >= shift]

    @property
    def shares_rows(self) -> bool:
        """Whether any row holds several sequences."""
        if self.sequences is None:
            return False
        rows = self.sequences.values[self.sequences.starts] // self.shape[1]
        return bool((np.diff(rows) == 0).any())


def from_host(values: Array, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(np.ascontiguousarray(values)), device)


def batch_to(inputs: Inputs, device: torch.device) -> dict[str, Any]:
    def sent(values: Any) -> Any:
        if type(values) is Tensor:  # as most are. The general way takes ten times as long.
            return to_device(values, device)
        return recursively_apply(to_device, values, device)

    return {name: sent(values) for name, values in inputs.items()}


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor. To CUDA it goes from pinned memory, so the host can run ahead of the GPU."""
    if values.is_cpu and device.type in PINNING:
        # `pin_memory` refuses a tensor whose elements overlap, as those of an expanded one do.
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def bucket(size: int) -> int:
    """`size` rounded up by at most an eighth, or by 16, so that compiled graphs meet few shapes."""
    step = max(1 << max(size.bit_length() - 4, 0), 16)
    return math.ceil(size / step) * step


def padding_index(model: nn.Module) -> int | None:
    """The id from which RoBERTa-like models count positions, plus one. None for other models."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "embeddings" and not isinstance(module, nn.Embedding):
            return getattr(module, "padding_idx", None)
    return None


def first_position(model: nn.Module) -> int:
    index = padding_index(model)
    return 0 if index is None else index + 1


def position_limit(model: nn.Module) -> int | None:
    """The longest row that the model takes, if it states one."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    return positions and positions - first_position(model)


def own_positions(ids: Tensor, ranks: Tensor, padding_index: int | None) -> Tensor:
    """The position ids that a model gives each sequence by itself, from its `ranks` 0, 1, 2...

    RoBERTa skips its padding id, even amid the text.
    """
    if padding_index is None:
        return ranks
    counted = (ids != padding_index).long()
    counts = counted.cumsum(1)
    earlier_sequences = torch.where(ranks == 0, counts - counted, 0).cummax(1).values
    return (counts - earlier_sequences) * counted + padding_index
