"""Sampling from a masked diffusion model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def unmasking(
    model: Any, ids: Tensor, mask_id: int, allowed: Tensor, temperature: float = 0.7, seed: int = 0
) -> Iterator[Tensor]:
    """One row of ids, again after each step. A step draws the token at one mask, chosen at random.

    `allowed` says of each id whether it may be drawn.
    """
    generator, ids = torch.Generator().manual_seed(seed), ids.clone()
    masks = (ids == mask_id).nonzero()[:, 0]
    for at in masks[torch.randperm(len(masks), generator=generator)]:
        logits = model(input_ids=ids[None].to(model.device)).logits[0, at, : len(allowed)]
        scaled = logits.float().cpu().masked_fill(~allowed, -torch.inf) / temperature
        ids[at] = torch.multinomial(scaled.softmax(0), 1, generator=generator)
        yield ids.clone()
