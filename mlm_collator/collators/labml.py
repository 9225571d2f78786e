"""labml's `MLM` class, with its signature and its distribution, on this package's algorithm."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from .. import masking
from ..checks import integer, probability, token_ids
from ..guards import padded_with
from ..ragged import Ragged
from .options import labml_shares


class MLM:
    """Masks a tensor of ids of any shape, with a Bernoulli draw for each position.

    A target is replaced by any of the `n_tokens` ids with `randomize_prob`. Failing that it is
    kept with `no_change_prob`, and otherwise masked: 81/10/9 by default. Draws follow
    `torch.manual_seed`. Unlike labml's class, this one leaves its argument unchanged.

    Args:
        padding_token: The id of padding, which also pads the labels.
        mask_token: The id that hides a target.
        no_mask_tokens: More ids that are never targets.
        n_tokens: The size of the vocabulary.
        masking_prob: The chance that a position is a target.
        randomize_prob: The chance that a target is replaced by a random id.
        no_change_prob: The chance that a target which is not replaced is kept.

    >>> mlm = MLM(padding_token=0, mask_token=1, no_mask_tokens=[], n_tokens=10, masking_prob=1)
    >>> inputs, labels = mlm(torch.tensor([5, 6, 7, 0]))
    >>> labels.tolist()
    [5, 6, 7, 0]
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

    def __call__(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """ids -> (inputs, labels), where labels hold the padding token away from the targets."""
        if not torch.is_tensor(x) or x.is_floating_point():
            raise ValueError(f"Expected a tensor of integer token ids, got {x!r:.80}.")
        ids = x.numpy(force=True).astype(np.int64, copy=False)
        flat = ids.reshape(-1)
        shares = labml_shares(self.randomize_prob, self.no_change_prob)
        masked = masking.decide(
            Ragged(np.array([0, flat.size]), flat),  # Bernoulli draws need no sequence bounds
            ~np.isin(flat, self.no_mask_tokens),
            masking.Recipe(self.masking_prob, *shares, exact=False),
            masking.Replacements(self.mask_token, np.arange(self.n_tokens)),
            salt=int(torch.randint(2**62, (), device="cpu")),
        )
        inputs, labels = masked.inputs(ids), masked.labels(ids.shape, self.padding_token)
        guarded = padded_with(torch.from_numpy(labels).to(x), self.padding_token)
        return torch.from_numpy(inputs).to(x), guarded
