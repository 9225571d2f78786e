"""The output layer and its cross-entropy, a chunk of targets at a time.

A chunk's gradients are taken while its logits are at hand, so no logit is kept or computed twice.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

CHUNK = {"cpu": 2**23}  # logits at a time, by device
LARGE_CHUNK = 2**26
_FEWEST_ROWS = 128  # with fewer, the time goes to reading the weights


class Scores(NamedTuple):
    total: Tensor  # the summed loss, with smoothing and weights; the one to differentiate
    losses: Tensor  # (targets,) without
    guesses: Tensor | None  # (targets,)


def score_logits(
    logits: Tensor, labels: Tensor, smoothing: float, *, guess: bool, weights: Tensor | None = None
) -> Scores:
    """For logits that exist already. `weights` has a value for each target."""
    log_probabilities = logits.float().log_softmax(1)
    losses = F.nll_loss(log_probabilities, labels, reduction="none")
    terms = losses.lerp(-log_probabilities.mean(1), smoothing) if smoothing else losses
    total = terms.sum() if weights is None else (terms * weights).sum()
    return Scores(total, losses.detach(), logits.argmax(1) if guess else None)


def score_in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    smoothing: float,
    *,
    guess: bool,
    weights: Tensor | None = None,
) -> Scores:
    """`score_logits` of `hidden @ weight.T + bias`, multiplied in the type of `hidden`."""
    guesses = torch.empty_like(labels) if guess else None
    if not torch.is_grad_enabled():
        hidden, weight, bias = hidden.detach(), weight.detach(), bias.detach()
    with torch.autocast(hidden.device.type, enabled=False):
        total, losses = _Chunked.apply(hidden, weight, bias, labels, smoothing, guesses, weights)
    return Scores(total, losses, guesses)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        labels: Tensor,
        smoothing: float,
        guesses: Tensor | None,
        shares: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        exact = torch.promote_types(hidden.dtype, torch.float32)
        gradients = of_hidden, of_weight, of_bias = [
            torch.zeros_like(each, dtype=exact) if needed else None
            for each, needed in zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        ]
        context.smoothing, arguments = smoothing, (hidden, weight, bias, labels, shares)
        weight, bias = weight.to(hidden.dtype), bias.to(hidden.dtype)
        losses = hidden.new_empty(len(labels), dtype=exact)
        uniform = torch.zeros_like(losses)  # the losses against a uniform label
        rows = max(CHUNK.get(hidden.device.type, LARGE_CHUNK) // len(weight), _FEWEST_ROWS)
        room = hidden.new_empty(min(rows, len(labels)), len(weight))

        for chunk in (slice(start, start + rows) for start in range(0, len(labels), rows)):
            states, wanted = hidden[chunk], labels[chunk, None]
            scores = torch.addmm(bias, states, weight.T, out=room[: len(states)]).to(exact)
            if guesses is not None:
                guesses[chunk] = scores.argmax(1)
            torch.log_softmax(scores, 1, out=scores)
            losses[chunk] = -scores.gather(1, wanted)[:, 0]
            if smoothing:
                uniform[chunk] = -scores.mean(1)
            if not any(context.needs_input_grad):
                continue

            errors = scores.exp_()  # the gradient of the logits: what is predicted less what is due
            errors.scatter_add_(1, wanted, errors.new_full(wanted.shape, smoothing - 1))
            if smoothing:
                errors -= smoothing / len(weight)
            if shares is not None:
                errors *= shares[chunk, None]
            if of_bias is not None:
                of_bias += errors.sum(0)
            errors = errors.to(hidden.dtype)
            if of_hidden is not None:
                of_hidden[chunk] = errors @ weight
            if of_weight is not None and errors.dtype == exact:
                of_weight.addmm_(errors.T, states)
            elif of_weight is not None:
                of_weight += errors.T @ states

        context.save_for_backward(*gradients, *arguments)
        context.mark_non_differentiable(losses)
        terms = losses.lerp(uniform, smoothing) if smoothing else losses
        return (terms if shares is None else terms * shares).sum(), losses

    @staticmethod
    def backward(context: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, hidden, weight, bias, labels, shares = context.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            gradients = _differentiable_gradients(
                hidden, weight, bias, labels, shares, context.smoothing
            )
        scaled = (None if each is None else each * scale for each in gradients)
        return *scaled, None, None, None, None


def _differentiable_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, shares: Tensor | None,
    smoothing: float,
) -> list[Tensor | None]:  # fmt: skip
    """For a second derivative, which needs all the logits after all."""
    # Views end the search here. A tied weight would also be reached through `hidden`.
    views = hidden, weight, bias = [each.view_as(each) for each in (hidden, weight, bias)]
    logits = F.linear(hidden, weight.to(hidden.dtype), bias.to(hidden.dtype))
    total = score_logits(logits, labels, smoothing, guess=False, weights=shares).total
    learning = [each for each in views if each.requires_grad]
    found = iter(torch.autograd.grad(total, learning, create_graph=True))
    return [next(found) if each.requires_grad else None for each in views]
