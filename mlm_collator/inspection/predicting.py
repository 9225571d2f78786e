"""A model's loss and guess at each target of a batch, with no logits anywhere else."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from ..models.layout import Layout
from ..models.objective import Objective
from ..models.paths import Request
from ..models.probing import Inputs

Predict = Callable[[Inputs], tuple[Tensor, Tensor]]


@contextmanager
def predicting(model: nn.Module) -> Iterator[Predict]:
    """Within, the model is in evaluation mode. Afterwards each of its parts is as it was."""
    device, objective = next(model.parameters()).device, None

    def predict(batch: Inputs) -> tuple[Tensor, Tensor]:
        nonlocal objective
        layout, inputs = Layout.of(batch), send_to_device(dict(batch), device)
        objective = objective or Objective(model, inputs, fast=True)
        scores = None
        if objective.shift == 0:
            outputs = objective.total(model, inputs, Request(layout))[1]
            scores = objective.scores(outputs, inputs["labels"])
        if scores is None or scores.guesses is None:
            raise ValueError(
                f"{objective.name} does not predict a token at its own position, as a masked "
                "language model does. Load it with AutoModelForMaskedLM."
            )
        return scores.losses.float(), scores.guesses

    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield predict
    finally:
        for module, training in modes.items():
            module.training = training


def check_ids_fit(model: nn.Module, highest: int, name: str = "The model") -> None:
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if size is not None and highest >= size:
        raise ValueError(
            f"{name} has {size:,} ids, and the tokenizer gives the id {highest:,}. Use the model's "
            "own tokenizer."
        )
