"""Finding the loss and the logits in what a model returns, whichever container it uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_outputs import MaskedLMOutput

from ..columns import IGNORE_INDEX
from .attention.own_flash import without_flash


@dataclass
class TargetOutput(MaskedLMOutput):
    """What a model returns when it has computed no logits away from the targets: only `loss`."""

    # Each target's, for evaluation. With no annotation it is no field, so it has no position.
    scores = cast(Any, None)

    def __getitem__(self, key: Any) -> Any:
        if key not in (0, "loss"):  # or the last output would be the loss, and not the logits
            raise (KeyError if isinstance(key, str) else IndexError)(
                f"In training, fast_model returns only the loss, so it has no output {key!r}. Use "
                "fast_model(model, keep_logits=True)."
            )
        return self.loss


def tensors_in(outputs: object) -> Iterator[Tensor]:
    if isinstance(outputs, Tensor):
        yield outputs
    elif isinstance(outputs, Mapping | tuple | list):
        for part in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from tensors_in(part)


def loss_in(outputs: object) -> Tensor | None:
    """The loss in a model's outputs: a scalar, or under `DataParallel` one for each replica."""
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    first = next(tensors_in(outputs), None)
    return first if first is not None and first.ndim < 2 else None


def with_loss(outputs: Any, loss: Tensor) -> Any:
    """The outputs with `loss` in place of theirs, if they have one."""
    if loss_in(outputs) is None:
        return outputs
    if isinstance(outputs, Mapping):
        return type(outputs)(**{**outputs, "loss": loss})
    return loss if isinstance(outputs, Tensor) else (loss, *outputs[1:])


def logits_in(outputs: object) -> Tensor | None:
    """The output called logits, or else the first with a vector for each position."""
    if isinstance(outputs, Mapping) and outputs.get("logits") is not None:
        return next(tensors_in(outputs["logits"]), None)
    return next((part for part in tensors_in(outputs) if part.ndim == 3), None)


def target_positions(labels: Tensor) -> Tensor:
    return (labels.flatten() != IGNORE_INDEX).nonzero()[:, 0]


def logits_at_targets(outputs: object, labels: Tensor, shift: int = 0) -> Tensor | None:
    """The (targets, vocabulary) logits, each from `shift` positions before its label, or None."""
    logits, targets = logits_in(outputs), target_positions(labels)
    if logits is None:
        return None
    if logits.shape[:-1] == labels.shape:
        return logits.flatten(0, 1)[targets - shift]
    return logits if logits.shape[:-1] == targets.shape and not shift else None


def relative_error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return torch.inf
    error = (found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12)
    return float(error.nan_to_num(torch.inf))


def logits_for(model: Any, ids: Tensor) -> Tensor:
    """A transformers model's logits for `ids`. If it has a decoder, that gets the same ids."""
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with without_flash(model):
        return model(input_ids=ids, **decoder).logits
