"""A model's predictions at the targets of a batch, with no logits anywhere else."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..calling import Inputs, evaluation_mode
from ..checks import integer
from ..collators.guards import unguarded
from ..fast.attention.own_flash import without_flash
from ..fast.batch_layout import BatchLayout, batch_to, position_limit
from ..fast.install import unwrapped
from ..fast.loss.detection import OwnLoss
from ..fast.runner import ModelRunner, target_scores
from .embeddings import known_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST = 512  # for a model and a tokenizer that state no limit


class Predictor:
    """Takes batches on the CPU, whose targets are the positions with a label."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self.model = runner, runner.model
        self.device = next(self.model.parameters()).device
        inner = unwrapped(self.model)
        signature = OwnLoss.of_signature(inner, type(inner).forward)
        self._takes_mask = signature.takes("attention_mask")  # FNet in transformers 4 does not

    def logits(self, batch: Inputs) -> Tensor:
        """(targets, vocabulary)"""
        logits = self._runner.target_logits(self.model, *self._sent(batch))
        if logits is None:
            raise self._no_masked_lm()
        return logits

    def scores(self, batch: Inputs) -> tuple[Tensor, Tensor]:
        """Each target's loss, and the likeliest id there."""
        inputs, layout = self._sent(batch)
        _, outputs = self._runner.loss(self.model, inputs, layout, self._runner.own_loss(inputs))
        scores = target_scores(outputs, inputs["labels"], shift=0)
        if scores is None or scores.guesses is None:
            raise self._no_masked_lm()
        return scores.losses.float(), scores.guesses

    def _sent(self, batch: Inputs) -> tuple[Inputs, BatchLayout]:
        batch = unguarded(batch)
        if not self._takes_mask:
            batch.pop("attention_mask", None)
        layout, inputs = BatchLayout.of(batch), batch_to(batch, self.device)
        # A decoder would be given the labels, of which all but the targets are missing.
        has_decoder = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        if has_decoder or self._runner.own_loss(inputs).shift != 0:
            raise self._no_masked_lm()
        return inputs, layout

    def _no_masked_lm(self) -> ValueError:
        return ValueError(
            f"{type(unwrapped(self.model)).__name__} does not predict a token at its own position, "
            "as a masked language model does. Load an encoder with AutoModelForMaskedLM."
        )


@contextmanager
def predicting(model: nn.Module) -> Iterator[Predictor]:
    """Put the model in evaluation mode with its savings on, and afterwards back as it was."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a model, got {model!r:.60}. AutoModelForMaskedLM loads one.")
    runner = ModelRunner(model, fast=True)
    with evaluation_mode(model), without_flash(model), torch.no_grad(), runner.with_savings():
        yield Predictor(runner)


def check_ids_fit(model: nn.Module, highest: int, name: str = "The model") -> None:
    size = known_ids(model)
    if size is not None and highest >= size:
        raise ValueError(
            f"{name} has {size:,} ids, and the tokenizer gives the id {highest:,}. Use the model's "
            "own tokenizer or, if you added tokens, call "
            "model.resize_token_embeddings(len(tokenizer))."
        )


def row_length(model: nn.Module, tokenizer: PreTrainedTokenizerBase, wanted: int | None) -> int:
    """The most tokens in a row whose masks are to be predicted."""
    if tokenizer.mask_token_id is None:
        raise ValueError("The tokenizer has no mask token, which a masked language model needs.")
    limit, stated = position_limit(model), tokenizer.model_max_length
    if wanted is None:
        is_stated = stated < 10**9  # transformers gives a huge number for no limit
        wanted = min(limit or stated, stated) if limit or is_stated else _LONGEST
    least = tokenizer.num_special_tokens_to_add() + 1
    return integer("max_length", wanted, least, limit or math.inf)
