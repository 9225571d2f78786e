"""A model's loss and guess at each target of a batch, with no logits anywhere else."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..checks import integer
from ..fast.batch_layout import BatchLayout, batch_to, position_limit
from ..fast.dry_run import Inputs
from ..fast.install import temporarily_installed, unwrapped
from ..fast.runner import ModelRunner
from ..guards import unguarded

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST = 512  # for a model and a tokenizer that state no limit

Predict = Callable[[Inputs], tuple[Tensor, Tensor]]


@contextmanager
def predicting(model: nn.Module) -> Iterator[Predict]:
    """Yield a function from a batch to its targets' losses and guesses. The model is restored."""
    device = next(model.parameters()).device

    def predict(runner: ModelRunner, batch: Inputs) -> tuple[Tensor, Tensor]:
        batch = unguarded(batch)
        layout, inputs = BatchLayout.of(batch), batch_to(batch, device)
        own, scores = runner.own_loss(inputs), None
        if own.shift == 0:
            scores = runner.scores(runner.loss(model, inputs, layout)[1], inputs)
        if scores is None or scores.guesses is None:
            raise ValueError(
                f"{own.model_name} does not predict a token at its own position, as a masked "
                "language model does. Load it with AutoModelForMaskedLM."
            )
        return scores.losses.float(), scores.guesses

    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), temporarily_installed(unwrapped(model)):
            yield partial(predict, ModelRunner(model, fast=True))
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


def row_length(model: nn.Module, tokenizer: PreTrainedTokenizerBase, wanted: int | None) -> int:
    """The most tokens in a row that is to be scored."""
    if tokenizer.mask_token_id is None:
        raise ValueError("The tokenizer has no mask token, so its model cannot be scored this way.")
    limit, stated = position_limit(model), tokenizer.model_max_length
    if wanted is None:
        wanted = min(limit or (stated if stated < 10**9 else _LONGEST), stated)
    least = tokenizer.num_special_tokens_to_add() + 1
    return integer("max_length", wanted, least, limit or math.inf)
