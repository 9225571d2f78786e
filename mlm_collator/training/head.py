"""Logits at the targets only.

A masked-LM head treats each position alone, and in a small model it is most of the work. A hook
drops the other 85% of the hidden states between encoder and head. The model's own `forward` still
runs and its weights keep their names, so wrappers and checkpoints notice nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..columns import IGNORE_INDEX

# Exactly these: a subclass may use the hidden states for more than the head.
_FAMILIES = ("Bert", "DebertaV2", "DistilBert", "Esm", "ModernBert", "Roberta", "XLMRoberta")
_CLASSES = {f"{family}ForMaskedLM" for family in _FAMILIES}


def has_plain_head(model: nn.Module) -> bool:
    kind = type(model)
    return kind.__name__ in _CLASSES and kind.__module__.startswith("transformers.models.")


def logits_of(outputs: Any) -> Tensor:
    """The logits in a model's outputs, whichever container it uses."""
    if isinstance(outputs, Mapping):
        if "logits" in outputs:
            return outputs["logits"]
        outputs = list(outputs.values())
    return outputs if torch.is_tensor(outputs) else next(part for part in outputs if part.ndim > 1)


class TargetsOnlyHead:
    def __init__(self) -> None:
        self._positions: Tensor | None = None
        self._attached = False

    @contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        """Hook the encoder. Hold this for a whole loop: a new hook makes torch.compile retrace."""
        if self._attached or not has_plain_head(model):
            yield
            return
        self._attached = True
        try:
            with model.base_model.register_forward_hook(self._keep_targets):
                yield
        finally:
            self._attached = False

    def logits(self, model: nn.Module, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        """(positions, vocabulary) logits at flat `positions`, with or without the hook."""
        everywhere = inputs["input_ids"].numel()
        self._positions = positions if len(positions) < everywhere else None
        try:
            logits = logits_of(model(**inputs)).flatten(0, -2)
        finally:
            self._positions = None
        return logits.index_select(0, positions) if len(logits) == everywhere else logits

    def _keep_targets(self, encoder: nn.Module, args: Any, outputs: Any) -> Any:
        hidden = outputs[0]  # (batch, length, width), unless flash attention has unpadded it
        if self._positions is None or hidden.ndim != 3:
            return outputs
        targets = hidden.flatten(0, 1).index_select(0, self._positions)[None]
        if isinstance(outputs, tuple):
            return (targets, *outputs[1:])
        return type(outputs)(**{**outputs, "last_hidden_state": targets})


def target_positions(labels: Tensor) -> Tensor:
    return (labels.flatten() != IGNORE_INDEX).nonzero()[:, 0]


class Slots:
    """Gives the head one shape for each shape of batch, as compiled graphs and GPUs like it.

    Spare slots point at positions whose label is ignored.
    """

    def __init__(self) -> None:
        self._by_shape: dict[torch.Size, int] = {}

    def positions(self, labels: Tensor, most_per_row: int | None) -> Tensor:
        """The flat positions of the targets, then spare ones. Pass labels that are on the host."""
        spare = labels.flatten() == IGNORE_INDEX
        needed = len(spare) - int(spare.sum())
        slots = self._by_shape.get(labels.shape, len(labels) * (most_per_row or 0))
        if needed > slots:  # coins, words and packed rows have no tight bound, so leave headroom
            slots = needed + needed // 8 + 4 * int(needed**0.5)
        self._by_shape[labels.shape] = slots
        return spare.argsort(stable=True)[:slots]
