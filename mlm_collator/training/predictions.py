"""What Trainer's evaluation loop collects from a batch, for `compute_metrics` and `predict`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers.trainer_pt_utils import nested_detach

from ..fast.outputs import loss_in

_CACHES = ("cache", "past_key_values")


def predictions_in(outputs: Any, model: nn.Module, ignore_keys: list[str] | None) -> Any:
    """Every output but the loss."""
    if ignore_keys is None:
        config = getattr(model, "config", None)
        ignore_keys = [*getattr(config, "keys_to_ignore_at_inference", ()), *_CACHES]
    if isinstance(outputs, Mapping):
        return one_or_all(outputs[name] for name in outputs if name not in ("loss", *ignore_keys))
    parts = outputs if isinstance(outputs, tuple | list) else [outputs]
    return one_or_all(parts if loss_in(outputs) is None else parts[1:])


def one_or_all(parts: Iterable[Any]) -> Any:
    detached = nested_detach(tuple(parts))
    if len(detached) == 1:
        return detached[0]
    return detached or None


def repeated_rows(rows: int, accelerator: Accelerator) -> Tensor:
    """Which of this rank's rows Accelerate repeated, to fill the last batch of every rank."""
    numbers = torch.arange(rows) + rows * accelerator.process_index
    fresh = len(accelerator.gather_for_metrics(numbers.to(accelerator.device)))
    return numbers >= fresh
