"""Fits a masked-LM head, or only its bias, to the states of an encoder that stays as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...collators.mlm import MLMCollator
from ...compat import overriding
from ...fast.attention.own_flash import without_flash
from ...fast.batch_layout import position_limit
from ...fast.checks.dry_run import dry_run
from ...ragged import Ragged
from ..scratch.count_init import log_frequencies
from .resizing import tables

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ROW, _RATE = 128, 0.2  # the most tokens in a row of the sample, and the share that is masked
# Tuned on multilingual BERT, moved to Arabic. A full step would follow the sample's noise.
_BIAS_MASKS, _BIAS_STEP = 512, 0.6
# Tuned on all-MiniLM-L6-v2, with English Wikipedia.
_HEAD_MASKS, _STATE_RIDGE, _EMBEDDING_RIDGE = 4096, 1.0, 3.0
_GAINS = (0, 0.25, 0.5, 0.7, 1, 1.4, 2, 3, 4, 6)
_LINEAR = 3  # GELU is nearly linear around it, and the normalisation takes it off again


class StatesAtMasks(NamedTuple):
    """The encoder's states at some masks. It runs once, and the head as often as need be."""

    states: Tensor  # (masks, width)
    targets: Tensor  # (masks,)
    head: Callable[[Tensor], Tensor]  # states -> logits
    log_frequencies: Tensor  # (ids,) in all of the sequences


def _at_masks(
    model: Any, tokenizer: PreTrainedTokenizerBase, sequences: Ragged, count: int
) -> StatesAtMasks:
    """About `count` masks, in sequences that are drawn at random. The model must be in eval()."""
    rng = np.random.default_rng(0)
    encoder = model.base_model
    collator = MLMCollator(tokenizer)
    width = min(_ROW, position_limit(model) or _ROW)
    states, targets = [], []
    with without_flash(model), dry_run(model, model.device):
        for at in rng.permutation(len(sequences)):
            row = sequences.values[sequences.bounds[at] : sequences.bounds[at + 1]]
            row = np.append(row[:-1][: width - 1], row[-1:])  # cut, but with its closing token
            eligible = np.flatnonzero(collator.plan.maskable[row])
            if not len(eligible):
                continue
            places = rng.choice(eligible, max(round(_RATE * len(eligible)), 1), replace=False)
            ids = torch.tensor(row, dtype=torch.long, device=model.device)
            targets.append(ids[places])
            ids[places] = tokenizer.mask_token_id
            output = encoder(input_ids=ids[None], return_dict=True)
            states.append(output.last_hidden_state[0, places])
            count -= len(places)
            if count <= 0:
                break
    if not states:
        raise ValueError("The text has no token that can be masked. Check it and the tokenizer.")

    def head(states: Tensor) -> Tensor:
        given = type(output)(last_hidden_state=states[None])
        with overriding(encoder, forward=lambda *_, **__: given):
            logits = model(input_ids=ids.new_zeros(1, len(states)), return_dict=True).logits
        return logits[0].float()

    counts = np.bincount(sequences.values, minlength=collator.vocabulary.size)
    known = log_frequencies(counts, collator)
    guess = F.pad(known, (0, model.config.vocab_size - len(known)), value=float(known.min()))
    return StatesAtMasks(torch.cat(states), torch.cat(targets), head, guess.to(model.device))


@torch.no_grad()
def fit_bias(model: Any, tokenizer: PreTrainedTokenizerBase, sequences: Ragged) -> None:
    """Move the output's bias, so that on average the model predicts the tokens' frequencies."""
    if not (biases := [table for table in tables(model) if table.ndim == 1]):
        return
    masked = _at_masks(model, tokenizer, sequences, _BIAS_MASKS)
    predicted = masked.head(masked.states).softmax(1).mean(0)
    gap = masked.log_frequencies - torch.log(predicted + 1e-12)
    for bias in biases:
        bias += _BIAS_STEP * gap


@torch.no_grad()
def fit_head(
    model: Any, tokenizer: PreTrainedTokenizerBase, sequences: Ragged, names: Sequence[str]
) -> None:
    """Fit the weights with these names, and no other, as a linear discriminant.

    The bias is the log frequencies, and the dense layer regresses a target's embedding on its
    state. The normalisation gets the gain that is best on other masks: at worst 0, with which the
    model guesses by frequency.
    """
    masked = _at_masks(model, tokenizer, sequences, _HEAD_MASKS)
    table = model.get_input_embeddings().weight
    weights = {name: model.get_parameter(name) for name in names}
    by_id = tables(model)
    shares = masked.log_frequencies.exp()
    checked = slice(len(masked.targets) // 8 + 1)  # these masks choose the gain, and the rest fit
    embeddings = table.float() - shares @ table.float()
    states, wanted = masked.states.float(), embeddings[masked.targets]
    centred = (states - states.mean(0))[checked.stop :]
    matrix = _ridge(centred.T @ centred, centred.T @ wanted[checked.stop :], _STATE_RIDGE)
    matrix = _ridge(embeddings.T * shares @ embeddings, matrix.T, _EMBEDDING_RIDGE)
    spread = float(((states - states.mean(0)) @ matrix.T).std().nan_to_num()) or 1.0

    for weight in {*weights.values()} - {table}:
        weight[:] = masked.log_frequencies if weight in by_id and weight.ndim == 1 else 0
    for name, weight in weights.items():
        if weight.shape == matrix.shape and weight not in by_id:
            weight[:] = matrix / spread
            if (bias := weights.get(name.removesuffix("weight") + "bias")) is not None:
                bias[:] = _LINEAR - matrix @ states.mean(0) / spread

    def loss_with(gain: float) -> float:
        for name, weight in weights.items():
            if name.endswith("weight") and weight.ndim == 1:
                weight[:] = gain * spread
        return float(F.cross_entropy(masked.head(masked.states[checked]), masked.targets[checked]))

    loss_with(min(_GAINS, key=loss_with))


def _ridge(moments: Tensor, right: Tensor, strength: float) -> Tensor:
    penalty = (strength * moments.diag().mean() + 1e-12) * torch.eye(len(moments)).to(moments)
    return torch.linalg.solve(moments + penalty, right)
