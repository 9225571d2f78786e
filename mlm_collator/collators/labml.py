"""labml's `MLM` class, with its signature and its distribution, on this package's algorithm."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from .. import masking
from ..checks import integer, probability, token_ids
from ..masking import Masked, Recipe, Replacements
from ..ragged import Array, Ragged
from .guards import padded_with
from .options import labml_shares


class MLM:
    """Masks a tensor of ids, with a Bernoulli draw for each position or with exact counts.

    By default a target is replaced by any of the `n_tokens` ids with `randomize_prob`. Failing that
    it is kept with `no_change_prob`, and otherwise masked: 81/10/9. Draws follow
    `torch.manual_seed`. Unlike labml's class, this one leaves its argument unchanged.

    Args:
        padding_token: The id of padding, which also pads the labels.
        mask_token: The id that hides a target.
        no_mask_tokens: More ids that are never targets.
        n_tokens: The size of the vocabulary.
        masking_prob: The chance that a position is a target.
        randomize_prob: The chance that a target is replaced by a random id.
        no_change_prob: The chance that a target which is not replaced is kept.
        strategy: "labml", or "exact" for counts that hold in each sequence, as `MLMCollator` has
            them. The targets then split 80/10/10, and no random id is one that is never masked.
        batch_first: Whether the sequence is the last axis, and not the first as in labml. Only
            exact counts depend on it.

    >>> mlm = MLM(padding_token=0, mask_token=1, no_mask_tokens=[], n_tokens=10, strategy="exact")
    >>> inputs, labels = mlm(torch.randint(2, 10, (100, 3)))
    >>> (labels != 0).sum(0).tolist()
    [15, 15, 15]
    """

    def __init__(
        self,
        *,
        padding_token: int,
        mask_token: int,
        no_mask_tokens: Iterable[int],
        n_tokens: int,
        masking_prob: float = 0.15,
        randomize_prob: float = 0.1,
        no_change_prob: float = 0.1,
        strategy: str = "labml",
        batch_first: bool = False,
    ) -> None:
        self.padding_token = integer("padding_token", padding_token)
        self.mask_token = integer("mask_token", mask_token)
        self.no_mask_tokens = [
            *token_ids("no_mask_tokens", no_mask_tokens),
            self.padding_token,
            self.mask_token,
        ]
        self.n_tokens = integer("n_tokens", n_tokens, 1)
        self.masking_prob = probability("masking_prob", masking_prob)
        self.randomize_prob = probability("randomize_prob", randomize_prob)
        self.no_change_prob = probability("no_change_prob", no_change_prob)
        self.strategy = strategy
        self.batch_first = batch_first
        self._recipe()  # so that a wrong option fails here

    def __call__(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """ids -> (inputs, labels), where labels hold the padding token away from the targets."""
        if not torch.is_tensor(x) or x.is_floating_point():
            raise ValueError(f"Expected a tensor of integer token ids, got {x!r:.80}.")
        # The algorithm has each sequence along the last axis.
        sequence_axis = 0 if self.strategy == "exact" and not self.batch_first else -1
        ids = x.movedim(sequence_axis, -1).numpy(force=True).astype(np.int64, copy=False)

        def like_x(values: Array) -> torch.Tensor:
            return torch.from_numpy(values).movedim(-1, sequence_axis).contiguous().to(x)

        masked = self._decide(ids)
        inputs, labels = masked.inputs(ids), masked.labels(ids.shape, self.padding_token)
        return like_x(inputs), padded_with(like_x(labels), self.padding_token)

    def _decide(self, ids: Array) -> Masked:
        recipe, flat = self._recipe(), ids.reshape(-1)
        eligible = ~np.isin(flat, self.no_mask_tokens)
        salt = int(torch.randint(2**62, (), device="cpu"))
        if not (recipe.exact and ids.ndim and ids.size):  # Bernoulli draws need no sequence bounds
            everything = Ragged(np.array([0, flat.size]), flat)
            any_id = Replacements(self.mask_token, np.arange(self.n_tokens))
            return masking.decide(everything, eligible, recipe, any_id, salt=salt)

        sequences = Ragged.of_array(ids)
        numbers = np.arange(len(sequences))  # so that equal sequences get masks of their own
        replacements = self._ordinary_replacements(flat[eligible])
        return masking.decide(sequences, eligible, recipe, replacements, salt=salt, numbers=numbers)

    def _recipe(self) -> Recipe:
        random, keep = self.randomize_prob, self.no_change_prob
        if self.strategy == "labml":
            return Recipe(self.masking_prob, *labml_shares(random, keep), exact=False)
        if self.strategy != "exact":
            raise ValueError(f"strategy must be one of ('labml', 'exact'), got {self.strategy!r}.")
        if random + keep > 1 + 1e-9:
            raise ValueError(
                f"With exact counts, randomize_prob ({random}) and no_change_prob ({keep}) must "
                "not add up to more than 1. Lower one of them."
            )
        return Recipe(self.masking_prob, max(1 - random - keep, 0), random, exact=True, at_least=1)

    def _ordinary_replacements(self, originals: Array) -> Replacements:
        strangers = originals[(originals < 0) | (originals >= self.n_tokens)]
        if len(strangers):
            raise ValueError(f"The id {strangers[0]} is not one of the {self.n_tokens} n_tokens.")
        pool = np.flatnonzero(~np.isin(np.arange(self.n_tokens), self.no_mask_tokens))
        return Replacements.avoiding_originals(self.mask_token, pool, self.n_tokens)
