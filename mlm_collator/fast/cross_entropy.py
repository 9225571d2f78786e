"""Fused linear cross-entropy: the output layer and the loss, a chunk of targets at a time.

For `hidden` of shape (targets, width) and `weight` of shape (vocabulary, width), only a (chunk,
vocabulary) block of logits exists at once. Its gradients are computed in the forward pass, while
the block is at hand, so no logit is stored or computed twice. With BERT's 30,522 ids, a CPU's chunk
is 2**23 // 30,522 = 274 targets, or 33 MB in float32.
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
    losses: Tensor  # (targets,) with neither
    guesses: Tensor | None  # (targets,)


def score_logits(
    logits: Tensor, labels: Tensor, smoothing: float, *, guess: bool, weights: Tensor | None = None
) -> Scores:
    """The cross-entropy of (targets, vocabulary) logits. `weights` has one for each target."""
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
    """`score_logits` of `hidden @ weight.T + bias`, multiplied in the dtype of `hidden`."""
    guesses = torch.empty_like(labels) if guess else None
    if not torch.is_grad_enabled():
        hidden, weight, bias = hidden.detach(), weight.detach(), bias.detach()
    with torch.autocast(hidden.device.type, enabled=False):
        total, losses = _FusedLinearCrossEntropy.apply(
            hidden, weight, bias, labels, smoothing, guesses, weights
        )
    return Scores(total, losses, guesses)


class _FusedLinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        labels: Tensor,
        smoothing: float,
        guesses: Tensor | None,
        loss_weights: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        accumulate_dtype = torch.promote_types(hidden.dtype, torch.float32)
        gradients = grad_hidden, grad_weight, grad_bias = [
            torch.zeros_like(each, dtype=accumulate_dtype) if needed else None
            for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        ctx.smoothing, arguments = smoothing, (hidden, weight, bias, labels, loss_weights)
        weight, bias = weight.to(hidden.dtype), bias.to(hidden.dtype)
        losses = hidden.new_empty(len(labels), dtype=accumulate_dtype)
        uniform = torch.zeros_like(losses)  # the losses against a uniform label
        rows = max(CHUNK.get(hidden.device.type, LARGE_CHUNK) // len(weight), _FEWEST_ROWS)
        buffer = hidden.new_empty(min(rows, len(labels)), len(weight))

        for chunk in (slice(start, start + rows) for start in range(0, len(labels), rows)):
            states, targets = hidden[chunk], labels[chunk, None]
            scores = torch.addmm(bias, states, weight.T, out=buffer[: len(states)]).to(
                accumulate_dtype
            )
            if guesses is not None:
                guesses[chunk] = scores.argmax(1)
            torch.log_softmax(scores, 1, out=scores)
            losses[chunk] = -scores.gather(1, targets)[:, 0]
            if smoothing:
                uniform[chunk] = -scores.mean(1)
            if not any(ctx.needs_input_grad):
                continue

            grad_logits = scores.exp_()  # softmax less the one-hot target
            grad_logits.scatter_add_(1, targets, grad_logits.new_full(targets.shape, smoothing - 1))
            if smoothing:
                grad_logits -= smoothing / len(weight)
            if loss_weights is not None:
                grad_logits *= loss_weights[chunk, None]
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            grad_logits = grad_logits.to(hidden.dtype)
            if grad_hidden is not None:
                grad_hidden[chunk] = grad_logits @ weight
            if grad_weight is not None and grad_logits.dtype == accumulate_dtype:
                grad_weight.addmm_(grad_logits.T, states)
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ states

        ctx.save_for_backward(*gradients, *arguments)
        ctx.mark_non_differentiable(losses)
        terms = losses.lerp(uniform, smoothing) if smoothing else losses
        return (terms if loss_weights is None else terms * loss_weights).sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, hidden, weight, bias, labels, loss_weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            gradients = _differentiable_gradients(
                hidden, weight, bias, labels, loss_weights, ctx.smoothing
            )
        scaled = (None if each is None else each * scale for each in gradients)
        return *scaled, None, None, None, None


def _differentiable_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, loss_weights: Tensor | None,
    smoothing: float,
) -> list[Tensor | None]:  # fmt: skip
    """Compute the gradients with a graph, for a second derivative. This needs all the logits."""
    # Views end the search here. A tied weight would also be reached through `hidden`.
    views = hidden, weight, bias = [each.view_as(each) for each in (hidden, weight, bias)]
    logits = F.linear(hidden, weight.to(hidden.dtype), bias.to(hidden.dtype))
    total = score_logits(logits, labels, smoothing, guess=False, weights=loss_weights).total
    learning = [each for each in views if each.requires_grad]
    found = iter(torch.autograd.grad(total, learning, create_graph=True))
    return [next(found) if each.requires_grad else None for each in views]
